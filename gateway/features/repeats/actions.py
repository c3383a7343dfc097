"""Turns a call of the gateway's own tool into the call that it confirms, which then goes the way of any write."""

from msgspec.structs import replace

from gateway.core.operation import Operation
from gateway.core.refusals import Cause, Refusal
from gateway.db.sql import Transaction
from gateway.features.repeats.rules import operation_in
from gateway.ledger import operations
from gateway.ledger.operations import Payload
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.request import Request
from gateway.protocol.headers import Use, routing_headers
from gateway.protocol.jsonvalue import JsonObject, as_object


async def confirmed_call(gateway: Gateway, request: Request) -> tuple[Request, Operation | None, Refusal | None]:
    """The request with the earlier call's tool and arguments, and that call's operation. Raises LedgerUnavailable."""

    def refused(why: str) -> tuple[Request, None, Refusal]:
        return request, None, Refusal(Cause.BAD_TOKEN, detail=why)

    token = as_object(request.message.params.get("arguments")).get("confirm")
    if (operation_id := operation_in(gateway.authenticator.secret, request.principal, token)) is None:
        return refused("`confirm` is not a token that this caller was given")

    def read(tx: Transaction) -> tuple[Operation | None, JsonObject | None]:
        found = operations.get(tx, operation_id)
        return found, operations.get_payload(tx, found, Payload.ARGUMENTS) if found else None

    earlier, arguments = await gateway.ledger.read(read)
    if earlier is None or arguments is None:
        return refused("the call that this token is for is no longer stored")
    upstream = gateway.config.upstream_for(earlier.server)
    if upstream is None or upstream.name != request.upstream.name:
        owner = upstream.name if upstream else earlier.upstream
        return refused(f"this token is for the tool of the same name on the server {owner}")
    if request.identifying_headers.differing(earlier.headers, Use.ACCOUNT, Use.UNKNOWN):
        return refused("this token is for a call that was made under another account")

    request = request.with_params({"name": earlier.tool, "arguments": arguments})
    routing = await gateway.param_headers.headers(request.upstream_session, earlier.tool, arguments)
    if "mcp-name" in request.upstream_headers:
        routing |= await routing_headers("tools/call", request.message.params)
    return replace(request, upstream_headers=request.upstream_headers | routing), earlier, None
