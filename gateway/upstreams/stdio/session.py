"""The legacy era: a child that is one client's MCP session."""

import secrets

from gateway.protocol import answers, jsonvalue, messages
from gateway.protocol.answers import Received
from gateway.protocol.headers import SESSION
from gateway.protocol.jsonvalue import JsonObject
from gateway.upstreams.failures import MaybeSent
from gateway.upstreams.stdio import responses
from gateway.upstreams.stdio.child import Child
from gateway.upstreams.stdio.conversation import CANCELLED, PROGRESS, Conversation, Pending, params_of, with_params
from gateway.upstreams.stdio.mailbox import Mailbox
from gateway.upstreams.transport import Response

_CANCELLABLE = 1024
"""How many of the latest requests a cancellation can name. It often comes after its sender has hung up."""
_PART_OF_A_CALL = ("sampling/", "elicitation/", "notifications/message")
_CALLS = (messages.TOOLS_CALL, "prompts/get", "resources/read")


class Session(Conversation):
    def __init__(self, child: Child, principal: str) -> None:
        super().__init__(child, principal)
        self.id = secrets.token_urlsafe(24)
        self._accepted = False
        self._closing: str | None = None
        self._sent_as: dict[bytes, int] = {}
        self._listener: Mailbox | None = None
        self._backlog = Mailbox()
        """What the child said while no stream was open, such as the roots/list that follows the handshake."""

    @property
    def open(self) -> bool:
        return self._closing is None and self.child.alive

    @property
    def listened_to(self) -> bool:
        return self._listener is not None

    async def begin(self, initialize: JsonObject) -> Response:
        begun = False
        try:
            response = await self.post(initialize)
            if begun := self._accepted:
                response.headers.append((SESSION.encode(), self.id.encode()))
            return response
        finally:
            if not begun:
                self.close("its MCP session never began")

    def listen(self) -> Response:
        """A new GET stream takes over from the last, whose client may have gone without a sign."""
        mailbox = Mailbox()
        if self._listener:
            self._listener.move_to(mailbox)
            self._listener.close()
        self._backlog.move_to(mailbox)
        self._listener = mailbox

        def hung_up() -> None:
            if self._listener is mailbox:
                self._listener = None
                mailbox.move_to(self._backlog)

        return responses.Stream(mailbox, hung_up)

    def close(self, cause: str) -> None:
        """Ends the child, as soon as no tool call is waited on."""
        self._closing = cause
        if not any(pending.method == messages.TOOLS_CALL for pending in self._pending.values()):
            self.child.stop(cause)

    async def _post(self, message: JsonObject) -> Response:
        await self.child.ready()
        if "method" in message and message.get("id") is not None:
            return await self._response(self._send(message))
        if message.get("method") == CANCELLED:
            number = self._sent_as.get(jsonvalue.canonical(params_of(message).get("requestId")))
            if number is None:
                return responses.empty(202)
            message = with_params(message, requestId=number)
        self._write(message)
        return responses.empty(202)

    def _send(self, request: JsonObject) -> Pending:
        pending = super()._send(request)
        self._sent_as[jsonvalue.canonical(pending.id)] = pending.number
        if len(self._sent_as) > _CANCELLABLE:
            del self._sent_as[next(iter(self._sent_as))]
        if _reaches_client(pending):
            self._backlog.move_to(pending.mailbox)
        return pending

    def _for_caller(self, answer: JsonObject, pending: Pending) -> JsonObject:
        self._accepted |= not answers.failed(answer)
        return super()._for_caller(answer, pending)

    def _route(self, received: Received) -> bool:
        return self._mailbox_for(received.body).offer(received.raw)

    def _mailbox_for(self, message: JsonObject) -> Mailbox:
        """Only progress says which request it is about. The rest goes where the client is likeliest to be reading."""
        streams = [pending for pending in self._pending.values() if _reaches_client(pending)]
        if message["method"] == PROGRESS:
            token = repr(params_of(message).get("progressToken"))
            for pending in reversed(streams):
                if repr(pending.progress_token) == token:
                    return pending.mailbox
        calls = [pending for pending in streams if pending.method in _CALLS]
        if len(calls) == 1 and message["method"].startswith(_PART_OF_A_CALL):
            return calls[0].mailbox
        return self._listener or ((calls or streams)[-1].mailbox if streams else self._backlog)

    def _finish(self, pending: Pending, ending: bytes | MaybeSent | None) -> None:
        super()._finish(pending, ending)
        if self._closing:
            self.close(self._closing)

    def _ended(self, cause: str) -> None:
        super()._ended(cause)
        if self._listener:
            self._listener.close()


def _reaches_client(pending: Pending) -> bool:
    """A client cannot answer before it has the session's id, and never sees the gateway's own requests."""
    return pending.method != "initialize" and not str(pending.id).startswith("onceward_")
