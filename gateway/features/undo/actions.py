"""Sends the undos that have been ordered for a run, latest first, each once the last is known to have worked."""

from functools import partial

from gateway.config.config import Config, Principal, Role, UpstreamConfig
from gateway.core.identity import Intent, addressed
from gateway.core.operation import Operation, State, Verification
from gateway.core.refusals import Cause, Refusal
from gateway.db.sql import Transaction
from gateway.features.undo import store as undo_store
from gateway.features.undo.store import DueUndo
from gateway.ledger import details, runs
from gateway.ledger.runs import Run
from gateway.pipeline import background_calls
from gateway.pipeline.gateway import Gateway


async def advance(gateway: Gateway, run_id: str) -> None:
    """Sends one undo after another, until none is left or one is held up. Raises LedgerUnavailable."""
    ledger = gateway.ledger
    run = await ledger.read_inline(lambda tx: runs.get(tx, run_id))
    due = await ledger.write(lambda tx: undo_store.take_next(tx, run), [run.lock])
    while due:
        undo = await _send_undo(gateway, run, due)
        locks = [run.lock, due.operation.content]
        if isinstance(undo, str):
            return await ledger.write(partial(undo_store.record_delay, run=run, due=due, why=undo), locks)
        due = await ledger.write(partial(_record_and_take_next, run=run, due=due, undo=undo), locks)
    return None


def _record_and_take_next(tx: Transaction, run: Run, due: DueUndo, undo: Operation) -> DueUndo | None:
    undo_store.record_sent(tx, run, due, undo)
    return undo_store.take_next(tx, run)


async def _send_undo(gateway: Gateway, run: Run, due: DueUndo) -> Operation | str:
    """The operation that has made up for the write, or why there is none yet."""
    undo_action = due.undo_action
    undo: Operation | Refusal | None = due.undo
    if undo_action is None or undo_action.upstream is None or undo_action.tool is None:
        return "its arguments cannot be read"
    if due.undo is None or due.undo.state in (State.NOT_APPLIED, State.HELD, State.UNKNOWN):
        write = await gateway.ledger.read_inline(lambda tx: details.details_of(tx, due.order.operation))
        upstream = _upstream_for(gateway.config, write.operation, undo_action.upstream)
        if upstream is None:
            return f"this gateway does not serve the upstream {undo_action.upstream}"
        name = run.given_name
        asked = Intent(
            run.principal, upstream.name, undo_action.tool, undo_action.arguments or {}, name, undoes=write.operation.id
        )
        intent = addressed(asked, upstream, write.headers or {})
        agent = gateway.config.agent_named(run.principal) or Principal(run.principal, Role.AGENT)
        undo = await background_calls.send(gateway, agent, run, intent)
    if isinstance(undo, Refusal) and undo.cause is Cause.APPROVAL_REQUIRED and undo.operation:
        return f"{undo.operation.tool} ({undo.operation.id}) is waiting for approval"
    if not isinstance(undo, Operation):
        return undo.text(undo_action.upstream, undo_action.tool) if undo else "it has not been sent"
    sent = undo.id
    stored = await gateway.ledger.read_inline(lambda tx: details.details_of(tx, sent))
    undo = stored.operation
    why = _why_not_done(undo, probed=stored.rule_in(gateway.config).verify is not None)
    if undo.undoes == due.order.operation:
        return why or undo
    # An agent has made the same call. That leaves nothing to send, if it came after the write and undid no other.
    if why is None and await gateway.ledger.write(partial(undo_store.credit, other=undo, due=due), [undo.content]):
        return undo
    advice = why or "if that undid this, accept it by hand"
    return f"{undo.tool} was not sent, because {undo.id} has the same key ({advice})"


def _upstream_for(config: Config, write: Operation, named: str) -> UpstreamConfig | None:
    """A gateway that does not serve the write's server may have that name for quite another one."""
    own = config.upstream_for(write.server)
    return own if own is None or named == write.upstream else config.upstreams.get(named)


def _why_not_done(undo: Operation, *, probed: bool) -> str | None:
    if undo.state is not State.SUCCEEDED:
        return f"{undo.tool} ({undo.id}) is {undo.state}{f': {undo.detail}' if undo.detail else ''}"
    if undo.accepted_by or undo.checked is Verification.CONFIRMED:
        return None
    if undo.checked is Verification.CONTRADICTED:
        return f"a probe has contradicted {undo.tool} ({undo.id})"
    return f"{undo.tool} ({undo.id}) has not been confirmed yet" if probed and undo.due_at else None
