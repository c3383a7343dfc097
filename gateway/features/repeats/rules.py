"""The gateway's own tool, where it is listed, and the tokens that it takes."""

from gateway.auth.authentication import Seal
from gateway.config.rules import OnRepeat, Rule
from gateway.protocol.jsonvalue import Json, JsonObject

TOOL = "onceward_repeat"

DEFINITION: JsonObject = {
    "name": TOOL,
    "title": "Repeat a call on purpose",
    "description": (
        "Sends an earlier call to this server once more, and returns its new answer. Use it only after a call was "
        "refused with repeat_unconfirmed, and only if you have read the earlier answer and do want it done again."
    ),
    "inputSchema": {
        "type": "object",
        "properties": {"confirm": {"type": "string", "description": "The token that the refusal gave"}},
        "required": ["confirm"],
    },
    "annotations": {"readOnlyHint": False, "idempotentHint": False},
}


def may_give_tokens(rule: Rule) -> bool:
    """Whether some call under the rule could be refused with `repeat_unconfirmed`."""
    return any(write.stops_repeats and write.on_repeat is not OnRepeat.REFUSE for write in rule.write_variants)


def token_for(secret: bytes, principal: str, operation_id: str) -> str:
    """An operation's id is no secret, so the token is signed."""
    return Seal(secret, principal, "").close(TOOL, operation_id)


def operation_in(secret: bytes, principal: str, token: Json) -> str | None:
    """The id of the operation that the token lets this principal repeat."""
    return Seal(secret, principal, "").open(TOOL, token.strip()) if isinstance(token, str) else None
