"""What a `once` operation holds back while it is unknown, or while its runs have missed its answer."""

from sqlalchemy import bindparam, delete, select

from gateway.config.rules import Effect, OnUnknown
from gateway.core.call import Call
from gateway.core.operation import Operation
from gateway.db.sql import Statement, Transaction, inserting
from gateway.db.tables.operations import holds, memberships

SCOPES = ("content", "whole_run", "tool_in_run")

_RUNS_OF = Statement(select(memberships.c.run).where(memberships.c.operation == bindparam("operation")))
_RAISED = Statement(select(holds.c.scope).where(holds.c.operation == bindparam("operation")))
_RAISE = inserting(holds)
_LIFT = Statement(delete(holds).where(holds.c.operation == bindparam("operation")))


def _run_scope(run: str) -> bytes:
    return run.encode()


def _tool_scope(run: str, server: str, tool: str) -> bytes:
    return f"{run}/{server}/{tool}".encode()


def scopes_covering(call: Call, run: str) -> dict[str, bytes | None]:
    """The scopes in which a hold stops this call. A key of any kind shows that it is not a reworded retry."""
    if call.intent.undoes:
        # A doubt about one write must not keep the others from being undone.
        return {"content": call.content, "whole_run": None, "tool_in_run": None}
    keyless = call.inferred and call.business is None
    tool = _tool_scope(run, call.intent.server_id, call.intent.tool) if keyless else None
    return {"content": call.content, "whole_run": _run_scope(run), "tool_in_run": tool}


def hold_for_unknown(tx: Transaction, operation: Operation) -> None:
    if operation.effect is not Effect.ONCE:
        return
    lift(tx, operation)
    tx.run(_RAISE, scope=operation.content, operation=operation.id)
    for (run,) in tx.rows(_RUNS_OF, operation=operation.id):
        if operation.on_unknown is OnUnknown.HOLD_RUN:
            tx.run(_RAISE, scope=_run_scope(run), operation=operation.id)
        elif operation.on_unknown is OnUnknown.HOLD_TOOL:
            tx.run(_RAISE, scope=_tool_scope(run, operation.server, operation.tool), operation=operation.id)


def hold_for_missed(tx: Transaction, operation: Operation) -> None:
    """Holds the tool in the operation's runs, since a caller that gave up may send the call again in other words."""
    if operation.effect is not Effect.ONCE or operation.undoes or operation.on_unknown is OnUnknown.CONTINUE:
        return
    raised = {bytes(scope) for (scope,) in tx.rows(_RAISED, operation=operation.id)}
    for (run,) in tx.rows(_RUNS_OF, operation=operation.id):
        if (scope := _tool_scope(run, operation.server, operation.tool)) not in raised:
            tx.run(_RAISE, scope=scope, operation=operation.id)


def lift(tx: Transaction, operation: Operation) -> None:
    tx.run(_LIFT, operation=operation.id)
