"""What `policy suggest` does: lists each server's tools, drafts the missing rules, and adds them to the file."""

from pathlib import Path
from typing import Any

from gateway.config.config import Config
from gateway.tools.authoring.config_saving import save_config
from gateway.tools.authoring.drafting.draft import rule_line
from gateway.tools.authoring.suggestions import drafts_for, rule_lines
from gateway.tools.authoring.tool_listing import list_tools_of
from gateway.tools.authoring.yaml_editing import YamlFile


def suggest_for(path: Path, config: Config, only: str | None, *, write: bool) -> dict[str, Any]:
    """The report that `--json` prints. `config` was loaded from `path`. Raises BadInput."""
    answers = list_tools_of(upstream for name, upstream in config.upstreams.items() if only in (None, name))
    listed = {name: tools for name, tools in answers.items() if isinstance(tools, dict)}
    problems = [f"cannot list the tools of {name}: {why}" for name, why in answers.items() if name not in listed]
    drafts = {name: drafts_for(config.upstreams[name], tools) for name, tools in listed.items()}
    written = []
    if write:
        # New rules go beside their upstream, since other configurations may use the same policy file.
        file = YamlFile(path)
        for name, rules in drafts.items():
            file.add(("upstreams", name, "tools"), rule_lines({tool: it for tool, it in rules.items() if it}))
        written = save_config(path, [file])
    return {
        "drafts": [
            {
                "upstream": name,
                "tool": tool,
                "rule": draft and draft.fields,
                "reason": draft and draft.reason,
                "line": rule_line(tool, draft),
            }
            for name, rules in drafts.items()
            for tool, draft in rules.items()
        ],
        "problems": problems,
        "written": [str(file) for file in written],
    }
