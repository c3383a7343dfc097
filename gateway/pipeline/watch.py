"""Follows one tools/call for its run: finds loops, adds warnings to the answer, and records the call."""

from msgspec.structs import replace

from gateway.config.rules import Effect, Rule
from gateway.core.call import RunContext
from gateway.core.identity import Intent
from gateway.core.refusals import Cause, Refusal
from gateway.features.loops import rules as loop_rules
from gateway.features.loops.rules import CallSummary, Loop
from gateway.ledger.call_log import CallRecord
from gateway.pipeline import notes
from gateway.pipeline.gateway import Gateway
from gateway.pipeline.run_cache import CachedRun
from gateway.protocol import answers
from gateway.protocol.jsonvalue import JsonObject
from gateway.telemetry import capture


class Watch:
    def __init__(
        self, gateway: Gateway, run_context: RunContext, intent: Intent, rule: Rule, trace_id: str | None
    ) -> None:
        self.standing: CachedRun | None = None
        self.loop: Loop | None = None
        """One that this call would carry past its limit."""
        self.warnings: list[str] = []
        self.exempt = rule.poll
        """It cannot be part of a loop."""
        self.silent = False
        """Its answer is to be left as it is."""
        self.stored: JsonObject | None = None
        """The response that is being replayed, before any note."""
        self.known_retry = False
        """The replay goes to a caller that is owed the first answer's structure, unchanged."""
        self.entry: CallRecord | None = None
        self.intent = intent
        self._gateway = gateway
        self._config = gateway.config
        self.run_context = run_context
        self._rule = rule
        self._trace_id = trace_id
        self._call = loop_rules.summary_of(intent, rule, gateway.clock())
        loops = self._config.loops
        self._enforced = loops is not None and (run_context.run is not None or loops.unnamed_runs)

    @property
    def reads(self) -> bool:
        return self._rule.effect is Effect.READ

    @property
    def in_shadow(self) -> bool:
        return self.intent.shadow or (self.standing is not None and self.standing.shadow)

    async def begin(self) -> None:
        loops = self._config.loops
        if loops or self.reads or self.silent:
            self.standing = await self._gateway.run_cache.of(self.run_context, self._call.at)
        if loops and self.standing and self._enforced and not self.exempt:
            self.loop = loop_rules.loop_to_block(loops, self.standing.recent, self._call)

    async def conclude(
        self, response: JsonObject, receipt: JsonObject, refusal: Refusal | None, size: int
    ) -> JsonObject:
        """The answer as the caller is to get it. The same object if there is nothing to add."""
        if self.entry:
            return response
        call = replace(self._call, at=self._gateway.clock())
        if refusal and not self.exempt:
            call = loop_rules.refused(call, refusal, self.loop)
        elif not self.exempt:
            call = loop_rules.answered(call, self.stored or response, executed=receipt.get("decision") == "executed")
        self._record(call, receipt, self._judge(call, refusal), response, size, refusal)
        if self.standing and call.kind and self._enforced:
            await self._gateway.run_cache.share(self.run_context, self.standing)
        if self.silent or not self.warnings:
            return response
        if refusal:
            return notes.added_to_refusal(response, " ".join(self.warnings))
        return notes.added(response, " ".join(self.warnings), text_only=self.known_retry)

    def close(self, receipt: JsonObject) -> None:
        """For a call that ended with no answer."""
        if self.entry is None:
            self._record(self._call, receipt, None, None, 0, None)

    def _judge(self, call: CallSummary, refusal: Refusal | None) -> str | None:
        rule = self._config.loops
        loop = loop_rules.loop_to_warn_of(rule, self.standing.recent, call) if rule and self.standing else None
        if refusal and refusal.cause is Cause.LOOP:
            return "blocked"
        if rule is None or loop is None:
            return None
        if self.silent or not self._enforced:
            return "recorded"
        self.warnings.append(loop_rules.warning(rule, loop))
        return "warned"

    def _record(
        self,
        call: CallSummary,
        receipt: JsonObject,
        loop: str | None,
        response: JsonObject | None,
        size: int,
        refusal: Refusal | None,
    ) -> None:
        intent, rule, captured = self.intent, self._rule, None
        if rule.capture:
            sensitive = self._config.sensitive_in(intent.upstream, intent.tool)
            # A replay may echo a value that only the first call had, and which the mask therefore cannot know.
            unsafe = self.stored and (rule.ignore or rule.key) and (sensitive or rule.capture.mask)
            shown = None if refusal or unsafe else response
            captured = capture.captured(rule.capture, sensitive, intent.arguments, shown)
        self.entry = CallRecord(
            call,
            receipt.get("decision", "rejected"),
            receipt.get("reason"),
            response is not None and answers.failed(response),
            rule.effect,
            rule.origin,
            receipt.get("operation"),
            intent.step,
            self._trace_id,
            loop,
            captured,
            refusal.cause.name.lower() if refusal else None,
        )
        self._gateway.run_cache.record(self.run_context, self.standing, self.entry, 0 if refusal else size)
