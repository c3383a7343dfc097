"""Checks every send, commit, effect and answer against the promises, knowing what really happened upstream."""

from gateway.ledger.outcomes import PROBE
from gateway.times import DAY
from tests.simulator import on_call, promises
from tests.simulator.calls import Attempt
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
        for earlier in self._operations.values():
            earlier.repeat_confirmed |= bool(earlier.attempts) and promises.is_confirmed(request.errand, earlier)

    def heard(self):
        """The successes that the ledger records as heard. It drops their guards, so a caller must have heard each."""
        rows = self._history.rows("SELECT id FROM operations WHERE heard AND state = 'succeeded'")
        heard = [self._operations[operation] for (operation,) in rows]
        for operation in heard:
            if not (operation.told or self._was_made_good(operation)):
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
            self._world.fail(LEDGER_TRUE, f"{operation} is contradicted, and no success here is false")
        operation.answered_late |= event.kind == "late_answer"
        if state == operation.state:
            return
        if operation.states:
            self._check_move(event)
        if operation.state == "sent" and operation.errand.verified:
            operation.attempts[-1].overdue = self._world.clock.alarm(ABSENT_AFTER)
        operation.overruled |= event.kind == "settled"
        operation.state, operation.told = state, False
        operation.states.add(state)
        operation.doubted |= state == "unknown"
        if event.actor == on_call.NAME and event.kind == "resolved":
            operation.overruled = True
            for attempt in operation.attempts:
                attempt.cleared |= state == "not_applied"
        self._check_record(operation)
        self._count_writes(operation)

    def _claimed(self, request, event):
        """Guards depend on how things stand at the claim. They are broken only if the request is then sent."""
        operation, world = event.operation, self._world
        attempt = Attempt(f"{request.id}{'+' * len(request.attempts)}", request, operation, world.clock())
        if not operation.attempts:
            sharing = (other.key_since for other in self._others(operation) if other.key == event.key)
            operation.run, operation.key, operation.key_since = event.run, event.key, next(sharing, world.clock())
            operation.owed_key = self._key_to_inherit(operation)
            for earlier in self._others(operation):
                if why := self._guard_against(operation, earlier, awaited=earlier.id in event.awaited):
                    attempt.objection = earlier, why
            operation.names.append((request.errand, operation.run))
        for attempts in (request.attempts, operation.attempts, world.attempts):
            attempts.append(attempt)

    def _guard_against(self, operation, earlier, *, awaited):
        errand, now = operation.errand, self._world.clock.travelled
        if promises.error_holds(errand, earlier, now) and not self.may_be_pruned(earlier):
            return "its error leaves it in doubt"
        return promises.guard_against(errand, operation.run, earlier, now, awaited=awaited)

    def _key_to_inherit(self, operation):
        earlier = [other for other in self._others(operation) if promises.same_intent(operation.errand, other.errand)]
        if not (earlier and earlier[-1].state == "not_applied") or self.may_be_pruned(earlier[-1]):
            return None
        return earlier[-1].key if earlier[-1].key_holds(self._world.clock()) else None

    def _others(self, operation):
        return [other for other in self._operations.values() if other.attempts and other is not operation]

    def _check_move(self, event):
        operation, state = event.operation, event.state
        move = f"{operation} became {state}"
        self._require(state in _MAY_FOLLOW.get(operation.state, (state,)), OUTCOMES_STAND, move)
        if event.actor == on_call.NAME:
            return
        if state == "released":
            self._require(self._was_cancelled(operation), NEVER_TWICE, f"{move}, and its principal never cancelled it")
        elif event.actor != PROBE:
            resent = state == "sent" and (operation.errand.deduplicated or operation.errand.effect == "idempotent")
            self._require(operation.state != "errored" or resent, OUTCOMES_STAND, f"{move} with no operator's say")
        if state == "not_applied":
            self._require(not operation.may_have_applied, LEDGER_TRUE, f"{move} with no evidence")

    def _was_cancelled(self, operation):
        made = [(operation.errand.principal, "cancel", f"made{attempt.id}") for attempt in operation.attempts]
        return any(other.state == "succeeded" and other.errand.content[:3] in made for other in self._others(operation))

    def _check_record(self, operation):
        if operation.applied:
            self._require(
                operation.state not in ("not_applied", "awaiting_input"), LEDGER_TRUE, f"{operation} had an effect"
            )
        elif not self._was_made_good(operation):
            self._require(operation.state != "succeeded", LEDGER_TRUE, f"{operation} had no effect")

    def _was_made_good(self, operation):
        """An idempotent write that was in doubt is settled by the success of an identical one."""
        twins = (other for other in self._others(operation) if other.errand.content == operation.errand.content)
        return operation.errand.effect == "idempotent" and operation.overruled and any(it.applied for it in twins)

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
        """The attempt that is being sent. None if there is none."""
        if not request.attempts:
            return self._world.fail(WRITTEN_FIRST, f"{request} was sent with no claim in the ledger")
        attempt, operation, errand = request.attempts[-1], request.operation, request.errand
        attempt.key = arguments.get(KEY)
        self._require(not attempt.sent, NEVER_TWICE, f"{attempt} was sent again")
        self._require(not request.disowned, NEVER_ZERO, f"{attempt} was sent after its caller was told otherwise")
        # A jump of the database's clock can end the lease and `absent_after` at once. No write may land after that.
        outrun = attempt.overdue() and not self._world.clock.leases_agree
        self._require(operation.state != "not_applied" or outrun, WRITTEN_FIRST, f"{attempt} was sent for {operation}")
        first = {name: value for name, value in arguments.items() if name != KEY} == operation.first.arguments
        self._require(first, NEVER_ZERO, f"{attempt} was sent with other arguments than those of {operation}")
        if "approval" in errand.rule:
            approved = attempt.claimed_at < operation.approved_until
            self._require(approved, APPROVED_FIRST, f"{attempt} was sent with no approval that still held")
        self._require(errand.content == operation.errand.content, NEVER_ZERO, f"{attempt} is not {operation}")
        self._check_not_twice(attempt)
        return attempt

    def _check_not_twice(self, attempt):
        operation, errand = attempt.operation, attempt.errand
        if attempt.objection:
            earlier, why = attempt.objection
            self._world.fail(NEVER_TWICE, f"{attempt} was sent in spite of {earlier}: {why}")
        if errand.effect != "idempotent" and not operation.key_holds(attempt.claimed_at):
            for other in operation.attempts:
                again = other.may_have_applied and other.errand.request_state == errand.request_state
                self._require(not again, NEVER_TWICE, f"{attempt} repeats {other}")
        if attempt is not operation.attempts[0]:
            return
        kept = operation.owed_key in (None, attempt.key)
        self._require(
            kept, NEVER_TWICE, f"{attempt} has a new key, so a late commit under {operation.owed_key} doubles"
        )
        if errand.token:
            owned = errand.principal == errand.repeats.errand.principal
            self._require(owned, NEVER_TWICE, f"{attempt} was sent on another principal's token")
        for earlier in self._others(operation):
            shared = promises.shared_identity(errand, earlier, self._world.clock.travelled)
            repeats = shared and earlier.may_have_applied
            self._require(not repeats, NEVER_TWICE, f"{attempt} has the same {shared} as {earlier}")

    def applied(self, attempt):
        operation, told_otherwise = attempt.operation, attempt.request.disowned
        self._check_record(operation)
        self._require(not told_otherwise, NEVER_ZERO, f"{attempt} took effect after its caller was told otherwise")
        effects = sum(other.applied for other in operation.attempts)
        self._require(effects == 1 or attempt.errand.effect == "idempotent", NEVER_TWICE, f"{operation} applied twice")

    def answering(self, request, answer):
        errand = request.errand
        if "confirm" in answer.receipt:
            self._check_token(request, answer)
        if errand.effect == "read":
            self._require(request.forwarded and not answer.receipt, NEVER_ZERO, f"the read {request} was not forwarded")
        elif answer.seen_applied:
            self._check_seen_applied(request, answer)
        elif answer.verdict == "replayed":
            self._check_replay(request, answer)
        elif answer.receipt.get("decision") == "refused":
            self._check_refusal(request, answer)
        elif errand.request_state and "did not send this request" in answer.text:
            self._disown(request)
        else:
            self._check_execution(request, answer)

    def _check_token(self, request, answer):
        operation = self._operations[answer.receipt["operation"]]
        self._require(operation.may_be_repeated, NEVER_TWICE, f"{request} was given a token for {operation}")

    def _check_seen_applied(self, request, answer):
        operation = self._operations[answer.receipt["operation"]]
        self._require(request.errand.content == operation.errand.content, NEVER_ZERO, f"{request} is not {operation}")
        done = operation.applied or self._was_made_good(operation)
        self._require(done, LEDGER_TRUE, f"{request} was told that {operation} had an effect")
        self._require("succeeded" in operation.states, WRITTEN_FIRST, f"{request} heard before the ledger")
        operation.names.append((request.errand, answer.receipt["run"]))

    def _check_execution(self, request, answer):
        operation = request.operation
        attempt = operation and operation.attempt_answered_with(answer.text)
        # While it waited, another caller's resend may have brought its operation's result.
        if not (attempt in request.attempts or (attempt and answer.made)):
            return self._world.fail(NEVER_ZERO, f"{request} got an answer that the upstream did not give to it")
        outcome = "succeeded" if answer.made else "awaiting_input" if answer.request_state else "errored"
        saved = outcome in operation.states or operation.answered_late
        return self._require(saved or attempt.cleared, WRITTEN_FIRST, f"{request} heard {outcome} before the ledger")

    def _check_replay(self, request, answer):
        operation, errand = self._operations[answer.receipt["operation"]], request.errand
        self._require(errand.content == operation.errand.content, NEVER_ZERO, f"{request} was taken for {operation}")
        source = operation.attempt_answered_with(answer.text)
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
        if answer.verdict in _DONE and request.attempts and operation is request.operation:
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
        age = self._world.clock.travelled - operation.began
        owed = not operation.ever_told and operation.errand.effect == "once" and operation.state in _SETTLED
        return age >= max(self._world.retention, DAY if owed else 0)

    def _disown(self, request):
        request.disowned = True
        sent = any(attempt.may_have_applied for attempt in request.attempts)
        self._require(not sent, NEVER_ZERO, f"{request} was sent, and told otherwise")

    def delivered(self, request, answer):
        """The gateway cannot see past its socket, so an answer counts as told once it is written to an open one."""
        operation = self._operations.get(answer.receipt.get("operation"), request.operation)
        if operation is None or request.hung_up or answer.verdict in ("in_progress", "key_conflict"):
            return
        state = "unknown" if answer.verdict == "outcome_unknown" else answer.receipt.get("state", "errored")
        operation.told |= state == operation.state
        operation.ever_told |= state in _SETTLED
        operation.doubted &= state not in _SETTLED
