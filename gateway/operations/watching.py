"""One tool call among its run's others: the loop that it is part of, and the warnings that its answer carries."""

from msgspec.structs import replace

from gateway.budgets import loops
from gateway.budgets.loops import Kind, Loop, LoopRule, Recent, Seen
from gateway.operations.identity import Intent, without
from gateway.operations.refusals import Cause, Refusal
from gateway.policy.rules import Rule
from gateway.protocol import answers, tasks
from gateway.protocol.jsonvalue import JsonObject


def asking(intent: Intent, rule: Rule, now: int) -> Seen:
    """The call, before it has an answer."""
    content = loops.fingerprint(intent.upstream, intent.tool, without(intent.arguments, rule.ignore))
    return Seen(now, intent.upstream, intent.tool, content)


def blocking(rule: LoopRule, recent: Recent, call: Seen) -> Loop | None:
    loop = loops.find(recent, call)
    return loop if loop and loop.count >= rule.block else None


def answered(call: Seen, response: JsonObject, *, executed: bool) -> Seen:
    if answers.asks_for_input(response) or tasks.handle_in(response):
        return call
    kind = Kind.ERROR if answers.failed(response) else Kind.EFFECT if executed else Kind.ANSWER
    return Seen(call.at, call.upstream, call.tool, call.content, loops.result_of(response), kind)


def refused(call: Seen, refusal: Refusal, loop: Loop | None) -> Seen:
    """A call that a loop stopped stands for one more round, so that trying again never pushes the loop out of sight."""
    if refusal.cause is Cause.LOOP and loop:
        result = loop.latest.result if loop.identical or loop.of_refusals else loops.UNTRIED
        return replace(call, result=result, kind=loop.latest.kind)
    if refusal.counts_as_loop:
        return replace(call, result=loops.fingerprint(refusal.cause.reason), kind=Kind.REFUSAL)
    return call


def found(rule: LoopRule, recent: Recent, call: Seen) -> Loop | None:
    """The loop that an answered call is part of, once that is long enough for a warning."""
    if call.kind is None or (rule.warn > 1 and loops.is_news(recent, call)):
        return None
    loop = loops.find(Recent([*recent.calls, call]), call)
    return loop if loop and loop.count >= rule.warn else None


def warning(rule: LoopRule, loop: Loop) -> str:
    return (
        f"[onceward:loop_warning] {loop}. Repeating it is unlikely to help, and after {rule.block} it is refused. "
        "Do something different, or stop and report what is in your way."
    )
