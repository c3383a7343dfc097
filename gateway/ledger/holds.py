"""The guards that an unknown `once` operation puts on its content and on its runs."""

from sqlalchemy import bindparam, delete, select

from gateway.ledger.sql import Statement, Transaction, inserting
from gateway.ledger.tables.of_operations import holds, memberships
from gateway.operations.calls import Call
from gateway.operations.states import Operation
from gateway.policy.rules import Effect, OnUnknown

SCOPES = ("content", "whole_run", "tool_in_run")

_RUNS_OF = Statement(select(memberships.c.run).where(memberships.c.operation == bindparam("operation")))
_RAISE = inserting(holds)
_LIFT = Statement(delete(holds).where(holds.c.operation == bindparam("operation")))


def _run_scope(run: str) -> bytes:
    return run.encode()


def _tool_scope(run: str, upstream: str, tool: str) -> bytes:
    return f"{run}/{upstream}/{tool}".encode()


def scopes_over(call: Call, run: str) -> dict[str, bytes | None]:
    """The scopes in which a hold stops this call. A key of any kind shows that it is not a reworded retry."""
    if call.intent.undoes:
        # A doubt about one write must not keep the others from being undone.
        return {"content": call.content, "whole_run": None, "tool_in_run": None}
    keyless = call.inferred and call.business is None
    tool = _tool_scope(run, call.intent.upstream, call.intent.tool) if keyless else None
    return {"content": call.content, "whole_run": _run_scope(run), "tool_in_run": tool}


def raise_all(tx: Transaction, operation: Operation) -> None:
    if operation.effect is not Effect.ONCE:
        return
    lift(tx, operation)
    tx.run(_RAISE, scope=operation.content, operation=operation.id)
    for (run,) in tx.rows(_RUNS_OF, operation=operation.id):
        if operation.on_unknown is OnUnknown.HOLD_RUN:
            tx.run(_RAISE, scope=_run_scope(run), operation=operation.id)
        elif operation.on_unknown is OnUnknown.HOLD_TOOL:
            tx.run(_RAISE, scope=_tool_scope(run, operation.upstream, operation.tool), operation=operation.id)


def lift(tx: Transaction, operation: Operation) -> None:
    tx.run(_LIFT, operation=operation.id)
