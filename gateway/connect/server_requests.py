"""Keeps a client's late response to one MCP session's request from answering a request of the next.

A server numbers its requests afresh in each session. The client does not know that its window has started another, and
may still be showing the old session's question.
"""

import secrets

from gateway.protocol import jsonvalue, messages
from gateway.protocol.jsonvalue import as_object
from gateway.protocol.messages import Message
from gateway.upstreams.stdio.conversation import CANCELLED, with_params


class RenewedIds:
    """The ids by which the client knows the requests of one session that the window started by itself."""

    def __init__(self) -> None:
        self._prefix = f"onceward-session-{secrets.token_hex(8)}-"

    def to_client(self, text: bytes) -> bytes:
        """For a request or a notification of the server's."""
        received = messages.receive(text)
        body = received.body if received else {}
        if "method" in body and body.get("id") is not None:
            return jsonvalue.encode(body | {"id": self._prefix + jsonvalue.encode(body["id"]).decode()})
        if body.get("method") == CANCELLED:
            cancelled = jsonvalue.encode(as_object(body.get("params")).get("requestId")).decode()
            return jsonvalue.encode(with_params(body, requestId=self._prefix + cancelled))
        return text

    def to_server(self, response: Message) -> Message | None:
        """None if it answers no request of this session."""
        if not (isinstance(response.id, str) and response.id.startswith(self._prefix)):
            return None
        try:
            own_id = jsonvalue.decode(response.id.removeprefix(self._prefix).encode())
            return messages.parse(jsonvalue.encode(response.body | {"id": own_id}))
        except (ValueError, messages.Rejected):
            return None
