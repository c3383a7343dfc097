"""Sentences about where an operation stands, which several pages share."""

from collections.abc import Sequence

from sqlalchemy import bindparam, func, select

from gateway.config.config import Config
from gateway.core.operation import Operation, State, Verification
from gateway.db.sql import Statement, Transaction
from gateway.db.tables.operations import payloads
from gateway.features.probes import finding_store
from gateway.features.probes.finding_store import LatestFinding
from gateway.features.probes.store import ProbeRecord
from gateway.ledger import operations, timelines
from gateway.ledger.operations import Payload
from gateway.operator.console import wording
from gateway.operator.console.formats import sentence
from gateway.protocol import jsonvalue
from gateway.runs.history import LARGEST_PAYLOAD
from gateway.runs.status import Obstacle
from gateway.telemetry.masking import Mask
from gateway.text import shortened

_LONGEST_SUMMARY, _LONGEST_VALUE = 120, 40
_SMALL_ARGUMENTS = Statement(
    select(payloads.c.sealed_by, payloads.c.data).where(
        payloads.c.operation == bindparam("operation"),
        payloads.c.kind == Payload.ARGUMENTS.value,
        func.length(payloads.c.data) <= LARGEST_PAYLOAD,
    )
)


def arguments_in_brief(tx: Transaction, operation: Operation, config: Config) -> str:
    """Enough of the masked arguments to tell two calls of one tool apart."""
    if operation.undoes:
        # An undo's arguments may quote secrets of the write, which only its own page knows to mask.
        return f"Undoes {operations.require(tx, operation.undoes).tool}"
    row = tx.row(_SMALL_ARGUMENTS, operation=operation.id)
    arguments = operations.decode_payload(tx.keys, operation, Payload.ARGUMENTS, row[0], row[1]) if row else None
    masked = jsonvalue.as_object(Mask(config.sensitive_in(operation.upstream, operation.tool), arguments)(arguments))
    pairs = (f"{name}: {shortened(jsonvalue.encode(value).decode(), _LONGEST_VALUE)}" for name, value in masked.items())
    return shortened(", ".join(pairs), _LONGEST_SUMMARY)


def check_of(checked: str, accepted_by: str | None, state: str) -> str:
    """A contradiction stays on record once it is settled, and is then shown under another name."""
    is_settled = checked == Verification.CONTRADICTED and (accepted_by or state == State.RELEASED)
    return "contradiction_settled" if is_settled else checked


def finding_in_words(finding: LatestFinding) -> str:
    if finding.off_plan and (finding.effect_is_there or finding.answer is finding.off_plan):
        return f"The real change is {finding.off_plan.detail}."
    answer = finding.answer.answer if finding.answer else None
    return wording.FINDINGS.get(answer or "", "The probe finds neither the effect nor its absence.")


def failed_probe(failure: ProbeRecord) -> str:
    return (
        f"The last probe failed, so nothing new is known. {sentence(failure.detail) if failure.detail else ''}".strip()
    )


def contradiction(tx: Transaction, operation: Operation) -> str:
    """Why an operation is contradicted, by the latest finding."""
    finding = finding_store.of_operation(tx, operation)
    if operation.state is not State.SUCCEEDED or finding.answer is None:
        return sentence(timelines.contradiction_of(tx, operation.id) or "a probe has contradicted it")
    if finding.is_as_intended:
        return "The effect has shown up since it was contradicted, so it must not be sent again."
    return f"The server reported success. {finding_in_words(finding)}"


def undo_progress(status: str, kind: str, detail: str | None, task: str | None) -> str:
    if status == "to_send":
        return sentence(detail or "its undo is under way")
    if kind == "manual":
        return f"A person must compensate it. {task or ''}".strip()
    return "Its correction has been sent. A person must accept what that cannot take back."


def fate_of_approved(operation: Operation, obstacles: Sequence[Obstacle], *, by_gateway: bool) -> str:
    """What has become of a call that is approved, or what will."""
    if operation.state is State.HELD and obstacles:
        return f"It is held up for now: {obstacles[0].text}"
    if operation.state is State.HELD:
        return "The gateway sends it." if by_gateway else "It goes through when the agent calls again."
    if operation.state is State.SUCCEEDED:
        return "It has been sent, and has succeeded."
    return f"{wording.STATES[operation.state]} {sentence(operation.detail) if operation.detail else ''}".strip()
