"""Checks every send, commit, effect and answer against the promises, knowing what really happened upstream."""

from gateway.ledger.outcomes import PROBE
from gateway.times import DAY
from tests.simulator import on_call, promises
from tests.simulator.history import CLAIMS
from tests.simulator.tools import ABSENT_AFTER, APPROVAL_LASTS, KEY

NEVER_TWICE = "never twice"
NEVER_ZERO = "never silently zero"
WRITTEN_FIRST = "written before sent"
OUTCOMES_STAND = "an acknowledged outcome stands"
LEDGER_TRUE = "the ledger tells the truth about effects"
BUDGETS_EXACT = "budgets are exact"
EVERYTHING_ENDS = "everything ends"
APPROVED_FIRST = "approved before sent"
NO_BUG = "the gateway logs no fault"

_SETTLED = ("succeeded", "errored")
_MAY_FOLLOW = {"succeeded": ("released",), "not_applied": (), "released": (), "denied": ()}
_MAY_HAVE_EFFECT = ("outcome_unknown", "in_progress")
_DONE = ("already_applied", "result_expired")


class Oracle:
    def __init__(self, world):
        self._world = world
        self._history = world.history
        self._operations = world.history.operations
        self._limit = world.config.allowance.run.writes
        self._full_at = {}

    def _require(self, holds, promise, detail):
        if not holds:
            self._world.fail(promise, detail)

    def calling(self, request):
        request.heard_before = self.heard()

    def heard(self):
        """The successes that the ledger records as heard. It drops their guards, so a caller must have heard each."""
        rows = self._history.rows("SELECT id FROM operations WHERE heard AND state = 'succeeded'")
        heard = [self._operations[operation] for (operation,) in rows]
        for operation in heard:
            if not operation.told:
                self._world.fail(NEVER_TWICE, f"{operation} has lost its guards, and no caller was told of it")
        return heard

    def committed(self, event):
        operation, state = event.operation, event.state
        operation.first = operation.first or self._world.requests[event.request]
        if event.kind in CLAIMS:
            self._claimed(self._world.requests[event.request], event)
        elif event.kind == "approved":
            operation.approved_until = self._world.clock() + APPROVAL_LASTS
        elif event.kind == "asked_again":
            operation.approved_until = 0
        elif event.kind == "contradicted":
            self._require("errored" in operation.states, LEDGER_TRUE, f"{operation} is contradicted, and was honest")
        operation.answered_late |= event.kind == "late_answer"
        if state == operation.state:
            return
        if operation.states:
            self._check_move(event)
        if operation.state == "sent" and operation.errand.verified:
            operation.requests[-1].overdue = self._world.clock.alarm(ABSENT_AFTER)
        operation.overruled |= event.kind == "settled"
        operation.state, operation.told = state, False
        operation.states.add(state)
        operation.doubted |= state == "unknown"
        if event.actor == on_call.NAME and event.kind == "resolved":
            operation.overruled = True
            for request in operation.requests:
                request.cleared |= state == "not_applied"
        self._check_record(operation)
        self._count_writes(operation)

    def _claimed(self, request, event):
        """Guards depend on how things stand at the claim. They are broken only if the request is then sent."""
        operation, awaited = event.operation, event.awaited
        errand, now = request.errand, self._world.clock.travelled
        request.claimed_at = self._world.clock()
        if not operation.requests:
            operation.run = event.run
            for earlier in self._others(operation):
                if why := promises.guard_against(errand, operation.run, earlier, now, awaited=earlier.id in awaited):
                    request.objection = earlier, why
            operation.names.append((errand, operation.run))
        request.operation = operation
        operation.requests.append(request)

    def _others(self, operation):
        return [other for other in self._operations.values() if other.requests and other is not operation]

    def _check_move(self, event):
        operation, state = event.operation, event.state
        move = f"{operation} became {state}"
        self._require(state in _MAY_FOLLOW.get(operation.state, (state,)), OUTCOMES_STAND, move)
        if event.actor == on_call.NAME:
            return
        if state == "released":
            self._require(self._was_cancelled(operation), NEVER_TWICE, f"{move}, and its principal never cancelled it")
        elif event.actor != PROBE:
            self._require(operation.state != "errored", OUTCOMES_STAND, f"{move} with no operator's say")
        if state == "not_applied":
            self._require(not operation.may_have_applied, LEDGER_TRUE, f"{move} with no evidence")

    def _was_cancelled(self, operation):
        made = [(operation.errand.principal, "cancel", f"made{request.id}") for request in operation.requests]
        return any(other.state == "succeeded" and other.errand.content[:3] in made for other in self._others(operation))

    def _check_record(self, operation):
        if operation.applied:
            self._require(
                operation.state not in ("not_applied", "awaiting_input"), LEDGER_TRUE, f"{operation} had an effect"
            )
        else:
            self._require(operation.state != "succeeded", LEDGER_TRUE, f"{operation} had no effect")

    def writes_of(self, principal, run):
        theirs = (other for other in self._operations.values() if other.errand.principal == principal)
        return sum(other.run == run and other.state not in ("not_applied", "held", "denied") for other in theirs)

    def _count_writes(self, operation):
        run = operation.errand.principal, operation.run
        spent = self.writes_of(*run)
        self._require(spent <= self._limit, BUDGETS_EXACT, f"{run} has {spent} writes, and its limit is {self._limit}")
        if spent + (operation.state == "not_applied") >= self._limit:
            self._full_at[run] = self._world.clock.travelled

    def sending(self, request, arguments):
        operation, errand = request.operation, request.errand
        self._require(not request.sent, NEVER_TWICE, f"{request} was sent again")
        self._require(not request.disowned, NEVER_ZERO, f"{request} was sent after its caller was told otherwise")
        if operation is None:
            return self._world.fail(WRITTEN_FIRST, f"{request} was sent with no claim in the ledger")
        # A jump of the database's clock can end the lease and `absent_after` at once. No write may land after that.
        outrun = request.overdue() and not self._world.clock.leases_agree
        self._require(operation.state != "not_applied" or outrun, WRITTEN_FIRST, f"{request} was sent for {operation}")
        first = {name: value for name, value in arguments.items() if name != KEY} == operation.first.arguments
        self._require(first, NEVER_ZERO, f"{request} was sent with other arguments than those of {operation}")
        if "approval" in errand.rule:
            approved = request.claimed_at < operation.approved_until
            self._require(approved, APPROVED_FIRST, f"{request} was sent with no approval that still held")
        self._require(errand.content == operation.errand.content, NEVER_ZERO, f"{request} is not {operation}")
        if request.objection:
            earlier, why = request.objection
            self._world.fail(NEVER_TWICE, f"{request} was sent in spite of {earlier}: {why}")
        if errand.effect != "idempotent" and not operation.key_holds(request.claimed_at):
            for other in operation.requests:
                again = other.sent and not other.cleared and other.errand.request_state == errand.request_state
                self._require(not again, NEVER_TWICE, f"{request} repeats {other}")
        if request is operation.requests[0]:
            for earlier in self._others(operation):
                shared = promises.shared_identity(errand, earlier, self._world.clock.travelled)
                repeats = shared and earlier.may_have_applied
                self._require(not repeats, NEVER_TWICE, f"{request} has the same {shared} as {earlier}")
        return None

    def applied(self, request):
        operation = request.operation
        self._check_record(operation)
        self._require(not request.disowned, NEVER_ZERO, f"{request} took effect after its caller was told otherwise")
        effects = sum(other.applied for other in operation.requests)
        self._require(effects == 1 or request.errand.effect == "idempotent", NEVER_TWICE, f"{operation} applied twice")

    def answering(self, request, answer):
        errand = request.errand
        if errand.effect == "read":
            self._require(request.sent and not answer.receipt, NEVER_ZERO, f"the read {request} was not forwarded")
        elif answer.verdict == "replayed":
            self._check_replay(request, answer)
        elif answer.receipt.get("decision") == "refused":
            self._check_refusal(request, answer)
        elif errand.request_state and "did not send this request" in answer.text:
            self._disown(request)
        else:
            self._check_execution(request, answer)

    def _check_execution(self, request, answer):
        operation = request.operation
        if not request.sent or operation.request_answered_with(answer.text) is not request:
            return self._world.fail(NEVER_ZERO, f"{request} got an answer that the upstream did not give to it")
        outcome = "succeeded" if answer.made else "awaiting_input" if answer.request_state else "errored"
        saved = outcome in operation.states or operation.answered_late
        return self._require(saved or request.cleared, WRITTEN_FIRST, f"{request} heard {outcome} before the ledger")

    def _check_replay(self, request, answer):
        operation, errand = self._operations[answer.receipt["operation"]], request.errand
        self._require(errand.content == operation.errand.content, NEVER_ZERO, f"{request} was taken for {operation}")
        source = operation.request_answered_with(answer.text)
        self._require(source, OUTCOMES_STAND, f"{request} got a result that is not that of {operation}")
        self._require(answer.receipt["state"] in operation.states, WRITTEN_FIRST, f"{request} heard before the ledger")
        if answer.receipt["state"] == "succeeded":
            self._require(answer.made, OUTCOMES_STAND, f"{request} got an error or a question for {operation}")
        if operation in request.heard_before:
            wanted = errand.inferred and errand.effect != "once"
            noted = "[onceward:replayed]" in answer.text
            self._require(noted and not wanted, NEVER_ZERO, f"{request} was swallowed as a repeat of {operation}")
        if errand.request_state is None and not (errand.inferred and errand.effect != "once"):
            operation.names.append((errand, answer.receipt["run"]))
        self._disown(request)

    def _check_refusal(self, request, answer):
        operation = self._operations.get(answer.receipt.get("operation"))
        if answer.verdict in _DONE and request.sent and operation is request.operation:
            # Its reply was lost, and the operation was settled before its sender was answered.
            self._require(operation.applied, LEDGER_TRUE, f"{request} was told that {operation} had an effect")
        elif answer.verdict not in _MAY_HAVE_EFFECT:
            self._disown(request)
        if "changed nothing" in answer.text:
            self._disown(request)
        if answer.verdict in (*_DONE, "released") and operation:
            self._require(operation.states & set(_SETTLED), NEVER_ZERO, f"{request} was told that {operation} is done")
        if answer.verdict == "result_expired":
            self._require(self.may_be_pruned(operation), OUTCOMES_STAND, f"the result of {operation} went too soon")
        if answer.verdict == "budget_exhausted":
            run = request.errand.principal, answer.receipt["run"]
            full = self.writes_of(*run) >= self._limit or self._full_at.get(run, -1) >= request.made_at
            self._require(full, BUDGETS_EXACT, f"{request} was refused while {run} had writes left")

    def may_be_pruned(self, operation):
        age = self._world.clock.travelled - operation.requests[0].made_at
        owed = not operation.ever_told and operation.errand.effect == "once" and operation.state in _SETTLED
        return age >= max(self._world.retention, DAY if owed else 0)

    def _disown(self, request):
        request.disowned = True
        self._require(not request.sent or request.cleared, NEVER_ZERO, f"{request} was sent, and told otherwise")

    def delivered(self, request, answer):
        """The gateway cannot see past its socket, so an answer counts as told once it is written to an open one."""
        operation = self._operations.get(answer.receipt.get("operation"), request.operation)
        if operation is None or request.hung_up or answer.verdict in ("in_progress", "key_conflict"):
            return
        state = "unknown" if answer.verdict == "outcome_unknown" else answer.receipt.get("state", "errored")
        operation.told |= state == operation.state
        operation.ever_told |= state in _SETTLED
        operation.doubted &= state not in _SETTLED
