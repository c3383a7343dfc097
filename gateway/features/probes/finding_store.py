"""What an operation's probes say by now. A contradiction stays on record, but the effect may have shown since."""

from dataclasses import dataclass

from gateway.core.operation import Operation
from gateway.db.sql import Transaction
from gateway.features.probes import store as probe_store
from gateway.features.probes.rules import ProbeAnswer
from gateway.features.probes.store import ProbeRecord

_IS_THERE: dict[str, bool] = {
    ProbeAnswer.APPLIED: True,
    ProbeAnswer.AS_PLANNED: True,
    ProbeAnswer.ABSENT: False,
    ProbeAnswer.UNCHANGED: False,
}
_OFF_PLAN = (ProbeAnswer.NOT_AS_PLANNED, ProbeAnswer.UNCHANGED)


@dataclass(frozen=True, slots=True)
class LatestFinding:
    answer: ProbeRecord | None
    """The latest answer about the effect, from `verify` if the rule has it."""
    off_plan: ProbeRecord | None
    """The latest answer of `expect`, if the change is not the planned one."""
    failure: ProbeRecord | None
    """A probe's last try, if that could not tell."""

    @property
    def effect_is_there(self) -> bool | None:
        return _IS_THERE.get(self.answer.answer) if self.answer else None

    @property
    def is_as_intended(self) -> bool:
        return bool(self.effect_is_there) and not self.off_plan


def of_operation(tx: Transaction, operation: Operation) -> LatestFinding:
    looks = [look for look in probe_store.history_of(tx, operation) if look.probe != "before"]
    last = {look.probe: look for look in looks}
    told = {look.probe: look for look in looks if look.answer != ProbeAnswer.CANNOT_TELL}
    expect = told.get("expect")
    return LatestFinding(
        told.get("verify", expect),
        expect if expect and expect.answer in _OFF_PLAN else None,
        next((look for look in last.values() if look.answer == ProbeAnswer.CANNOT_TELL), None),
    )
