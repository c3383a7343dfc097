"""What a shared gateway and its callers say to each other, one line at a time.

A caller begins with a JSON object whose `wants` is one of the words below. `connect` then passes its client's lines on
unchanged, and both sides count them from 0. Each line of the gateway's starts with the letter of its kind.

A `connect` that was started before an upgrade talks to the gateway of after it, so only add to this.
"""

ATTACH, STATUS, STOP, TOOLS = "attach", "status", "stop", "tools"

READY = b"R"
"""The answer to the caller's first line. For ATTACH the window's name follows, and for STATUS and TOOLS JSON."""
ENDED = b"X"
"""Why the caller must give up, as a JSON string."""

TAKEN = b"T"
"""The next of the client's lines has been read, and needs no answer."""
OPENED = b"O"
"""The next line is a request. Then comes the answer to give if the gateway dies, or nothing to have it resent."""
CLOSED = b"C"
"""A request's number, a space, and its answer. A cancelled request has none."""
MESSAGE = b"M"
"""Any other message for the client."""
STDERR = b"E"
STILL_THERE = b"?"
"""Sent while requests are open after the client's last line. `connect` exits if nobody reads its output."""
SET_UP = b"S"
"""The messages that set the MCP session up. `connect` gives them back if it has to attach again."""
