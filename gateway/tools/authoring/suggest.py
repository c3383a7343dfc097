"""What `policy suggest` does: drafts the missing rules, judges what probes have learned, and edits the file."""

from dataclasses import dataclass, field
from pathlib import Path

from gateway.config.config import Config
from gateway.config.load import PRESET
from gateway.config.rules import Effect, Rule
from gateway.db.database import BadLedger, LedgerUnavailable
from gateway.features.probes.comparison_rules import summarize
from gateway.features.probes.state_rules import EXISTS
from gateway.protocol.jsonvalue import JsonObject
from gateway.tools.authoring.config_saving import save_config
from gateway.tools.authoring.drafting.draft import rule_line
from gateway.tools.authoring.learning.evidence import ToolName, read_evidence
from gateway.tools.authoring.learning.judging import Evidence, judge
from gateway.tools.authoring.learning.pairing import learn_setting, pair_reads, reads_among
from gateway.tools.authoring.learning.promotion import promotion_of
from gateway.tools.authoring.suggestions import drafts_for, is_read_in, rule_lines
from gateway.tools.authoring.tool_listing import Tools, list_tools_of
from gateway.tools.authoring.yaml_editing import Replacement, YamlFile
from gateway.tools.input_files import BadInput


@dataclass
class Report:
    """What `--json` prints."""

    drafts: list[JsonObject] = field(default_factory=list)
    probes: list[JsonObject] = field(default_factory=list)
    pairs: list[JsonObject] = field(default_factory=list)
    """A `learn` for each `once` rule that has no probe. It is never written, since the rule may be a person's."""
    problems: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)


class Suggester:
    """Makes its edits in memory, so that what it reports is exactly what `save` would write."""

    def __init__(self, path: Path, config: Config) -> None:
        self.report = Report()
        self._path = path
        self._config = config
        self._files: dict[Path, YamlFile] = {}
        self._promotions: dict[YamlFile, dict[Replacement, JsonObject]] = {}
        """For each file, the edits to make, each with its entry in the report."""

    def suggest(self, only: str | None) -> None:
        """For one upstream, or for all."""
        answers = list_tools_of((it for name, it in self._config.upstreams.items() if only in (None, name)), self._path)
        listed = {name: tools for name, tools in answers.items() if isinstance(tools, dict)}
        self.report.problems += (f"cannot list the tools of {it}: {answers[it]}" for it in answers if it not in listed)
        self._judge_probes(listed)
        for upstream, tools in listed.items():
            self._draft(upstream, tools)

    def save(self) -> None:
        """Raises BadInput."""
        self.report.written = [str(path) for path in save_config(self._path, self._files.values())]

    def _opened(self, path: Path) -> YamlFile:
        if path.resolve() not in self._files:
            self._files[path.resolve()] = YamlFile(path)
        return self._files[path.resolve()]

    def _draft(self, upstream: str, tools: Tools) -> None:
        drafts = drafts_for(self._config.upstreams[upstream], tools)
        self.report.drafts += (
            {"upstream": upstream, "tool": tool, "rule": it and it.fields, "line": rule_line(tool, it)}
            for tool, it in drafts.items()
        )
        # New rules go beside their upstream, since other configurations may use the same policy file.
        if lines := rule_lines({tool: draft for tool, draft in drafts.items() if draft}):
            self._opened(self._path).add(("upstreams", upstream, "tools"), lines)
        policy = self._config.upstreams[upstream].policy
        unprobed = [tool for tool in tools if _lacks_a_probe(policy.rule_for(tool))]
        self.report.pairs += (
            {"upstream": upstream, "tool": tool, "learn": learn_setting(reads)}
            for tool, reads in pair_reads(tools, unprobed, reads_among(tools, drafts, policy)).items()
            if reads
        )

    def _judge_probes(self, listed: dict[str, Tools]) -> None:
        rules = {
            (upstream, tool): self._config.upstreams[upstream].policy.rule_for(tool)
            for upstream, tools in listed.items()
            for tool in tools
        }
        learning = {name: rule for name, rule in rules.items() if rule.learn and not rule.verify}
        try:
            found = read_evidence(self._config, learning) if learning else {}
        except (BadLedger, LedgerUnavailable) as error:
            self.report.problems.append(f"cannot read what probes have seen: {error}")
            return
        for name, rule in learning.items():
            unseen = [Evidence(summarize(probe, (), ())) for probe in rule.learn]
            self.report.probes.append(self._judged(name, found.get(name) or unseen, listed))
        for file, entries in self._promotions.items():
            for edit, why in file.replace(list(entries)).items():
                entries[edit].update(verify=None, not_written=why)

    def _judged(self, name: ToolName, candidates: list[Evidence], listed: dict[str, Tools]) -> JsonObject:
        """The first of a tool's reads that is good enough becomes its probe."""
        upstream, tool = name
        entry: JsonObject = {"upstream": upstream, "tool": tool, "reads": [], "verify": None, "not_written": None}
        # Where ids count up, a record of another kind can appear under the write's id by chance.
        for evidence in sorted(candidates, key=lambda it: EXISTS in it.summary.changed):
            probe = evidence.summary.probe
            server = probe.upstream or upstream
            read = listed.get(server, {}).get(probe.tool, [None])[0]
            judged = judge(evidence, listed[upstream][tool][0], read, self._config.sensitive_in(upstream, tool))
            objection = judged.objection if self._is_read(server, probe.tool) else "the policy does not call it a read"
            entry["reads"].append({"tool": probe.tool, "seen": judged.seen, "objection": objection})
            if judged.settings and not (objection or entry["verify"] or entry["not_written"]):
                try:
                    promotion = promotion_of(self._config, name, probe, judged.settings, judged.seen, self._opened)
                except BadInput as error:
                    entry["not_written"] = str(error)
                else:
                    entry["verify"] = promotion.verify
                    self._promotions.setdefault(promotion.file, {})[promotion.edit] = entry
        return entry

    def _is_read(self, upstream: str, tool: str) -> bool:
        server = self._config.upstreams.get(upstream)
        return server is not None and is_read_in(server, tool)


def _lacks_a_probe(rule: Rule) -> bool:
    is_own = rule.origin is not None and not rule.origin.startswith(PRESET)
    is_settled = rule.verify or rule.learn or (rule.forward_key and rule.forward_key.within)
    return is_own and rule.effect is Effect.ONCE and not (is_settled or rule.cases)
