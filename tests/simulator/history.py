"""What the ledger has durably said so far, read from its tables in plain SQL and not through the gateway's code."""

from dataclasses import dataclass, field

from gateway.times import parse_duration
from tests.simulator.calls import text_of
from tests.simulator.tools import TURNED_AWAY

CLAIMS = {"sent", "sent_again", "continued"}
_STEPS = {
    "claim commit": CLAIMS,
    "outcome commit": {"succeeded", "errored", "unknown", "not_applied", "awaiting_input"},
}
# Pruning deletes events, and one commit can hold several for one operation. So each is copied as it is written.
_JOURNAL = """
    CREATE TEMP TABLE IF NOT EXISTS journal (operation, run, kind, state, actor, request, key, awaited);
    CREATE TEMP TRIGGER IF NOT EXISTS journalling AFTER INSERT ON events BEGIN
        INSERT INTO journal
        SELECT o.id, r.name, new.kind, new.state, new.actor, o.request, coalesce(o.inherited_key, o.id),
            (SELECT group_concat(operation) FROM waiters)
        FROM operations o JOIN runs r ON r.id = o.run WHERE o.id = new.operation;
    END;
    DELETE FROM journal;
"""


@dataclass(eq=False)
class Operation:
    id: str
    run: str
    first: object = None
    """The request that created the operation, whether it was sent or held."""
    state: str = "not_applied"
    states: set = field(default_factory=set)
    """Every state that the operation has been in."""
    attempts: list = field(default_factory=list)
    key: str | None = None
    """What the ledger says its forwarded key is. An earlier operation of the same intent may have had it first."""
    key_since: int = 0
    owed_key: str | None = None
    """The key that it must inherit."""
    names: list = field(default_factory=list)
    """Its first request's errand, and those of the calls that were given its result, each with its run."""
    told: bool = False
    """A caller has been given its present outcome."""
    ever_told: bool = False
    """A caller has been told that the operation succeeded or errored."""
    doubted: bool = False
    """The operation has been unknown, and no caller has heard how it turned out."""
    overruled: bool = False
    """An operator or a probe has settled the operation."""
    repeat_confirmed: bool = False
    """Its identities may have passed to the repeat, and are free if that has no effect."""
    approved_until: int = 0
    answered_late: bool = False

    @property
    def errand(self):
        return self.first.errand

    @property
    def applied(self):
        return any(attempt.applied for attempt in self.attempts)

    @property
    def may_have_applied(self):
        return any(attempt.may_have_applied for attempt in self.attempts)

    @property
    def may_be_repeated(self):
        """Whether a model that has had its answer may confirm a repeat."""
        sent = [attempt for attempt in self.attempts if attempt.may_have_applied]
        turned_away = all(attempt.was_told(TURNED_AWAY) for attempt in sent)
        return turned_away or self.errand.rule.get("on_repeat") == "confirm"

    @property
    def began(self):
        return self.attempts[0].request.made_at

    def key_holds(self, now):
        """Whether the operation may be sent again under its forwarded key."""
        if not self.errand.deduplicated:
            return False
        return now < self.key_since + parse_duration(self.errand.rule["forward_key"]["within"])

    def attempt_answered_with(self, text):
        """Every reply of the model upstream has a text of its own."""
        first_line = text.partition("\n")[0]
        return next((sent for sent in self.attempts if sent.reply and text_of(sent.reply) == first_line), None)

    def __str__(self):
        return f"{self.id} ({self.state}, from {self.first})"


@dataclass(frozen=True)
class Event:
    operation: Operation
    run: str
    kind: str
    state: str
    actor: str | None
    request: int
    key: str
    awaited: list[str]
    """The operations that had a waiter at that moment."""


class History:
    def __init__(self, connection):
        self.operations = {}
        self._connection = connection
        self._seen = 0
        connection.executescript(_JOURNAL)

    def rows(self, query, *parameters):
        return self._connection.execute(query, parameters).fetchall()

    def steps_under_way(self):
        """The named steps that the open transaction is about to commit."""
        kinds = [kind for (kind,) in self.rows("SELECT kind FROM journal WHERE rowid > ?", self._seen)]
        return [step for step, its_kinds in _STEPS.items() if not its_kinds.isdisjoint(kinds)]

    def new_events(self):
        rows = self.rows("SELECT * FROM journal WHERE rowid > ? ORDER BY rowid", self._seen)
        self._seen += len(rows)
        for operation, run, kind, state, actor, request, key, awaited in rows:
            if operation not in self.operations:
                self.operations[operation] = Operation(operation, run)
            waited_for = (awaited or "").split(",")
            yield Event(self.operations[operation], run, kind, state, actor, int(request), key, waited_for)
