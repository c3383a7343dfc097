"""Loads onceward.yaml and the policy files that it names, and reports every problem in them at once."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gateway import shipped
from gateway.config import access, fields, soundness
from gateway.config.build import Overrides, PolicyFiles, build_config
from gateway.config.config import COMMAND_LINE, Config
from gateway.config.document import BadConfig, Document, Location, Problem, read_document
from gateway.config.sections import SERVER_FIELDS, ConfigFile, PolicyFile
from gateway.features.plans.settings import Plan
from gateway.protocol.jsonvalue import as_object

PRESET = "preset:"
LONE_POLICY = "default"
"""The name of the upstream that a policy file is given when it is loaded by itself."""

_Section = TypeVar("_Section", bound=fields.Section)
_CONFIG_FIELDS, _POLICY_FIELDS = set(ConfigFile.field_names()), set(PolicyFile.field_names())
_LEDGER_FIELDS = ("ledger", "retention")
_FIELDS_THAT_DECIDE_CALLS = ("upstreams", "budgets", "loops", "prices", "mode")
EXPLANATIONS = {
    "missing": "this field is required",
    "model_type": "expected fields, each written as name: value",
    "dataclass_type": "expected fields, each written as name: value",
    "dict_type": "expected entries, each written as name: value",
    "tuple_type": "expected a list",
    "too_short": "needs at least one entry",
    "string_type": "expected text",
    "bool_type": "expected true or false",
    "bool_parsing": "expected true or false",
}


def load_file(path: Path, overrides: Overrides | None = None, environment: Mapping[str, str] = os.environ) -> Config:
    """Raises BadConfig."""
    return load_document(read_document(path, str(path), environment), path.absolute().parent, overrides, environment)


def load_values(
    values: dict[str, Any], overrides: Overrides | None = None, environment: Mapping[str, str] = os.environ
) -> Config:
    """Loads the values that a file would hold, for a gateway that has no file. Raises BadConfig."""
    return load_document(Document(COMMAND_LINE, values), Path.cwd(), overrides, environment)


def load_ledger_settings(path: Path | None, environment: Mapping[str, str] = os.environ) -> Config:
    """Loads only the ledger and its retention, because an operator lacks the other secrets. Raises BadConfig."""
    document, folder = access.read_for_fields(_LEDGER_FIELDS, path, environment)
    kept = {name: value for name, value in as_object(document.data).items() if name in _LEDGER_FIELDS}
    document.data, document.path = kept | {"upstreams": {"none": {"url": "http://_"}}}, None
    return replace(load_document(document, folder, None, environment), upstreams={})


def is_policy_file(path: Path) -> bool:
    return is_policy(read_document(path, str(path), {}))


def is_policy(document: Document) -> bool:
    """Whether it is a preset's name or a file of only `default` and `tools`, not a gateway's configuration."""
    given = set(as_object(document.data))
    has_rules = not given.isdisjoint(_POLICY_FIELDS)
    return document.name.startswith(PRESET) or (has_rules and given.isdisjoint(_CONFIG_FIELDS))


def load_rules(path: Path, environment: Mapping[str, str] = os.environ) -> Config:
    """Loads only what decides calls, so that no secret is needed. A policy file gets one upstream. Raises BadConfig."""
    document = read_document(path, str(path), environment)
    if is_policy(document):
        return load_lone_policy(path, document, environment)
    document.problems = [problem for problem in document.problems if _decides_calls(problem.location)]
    document.path = None
    if isinstance(document.data, dict):
        document.data = {name: value for name, value in document.data.items() if _decides_calls((name,))}
    upstreams = as_object(as_object(document.data).get("upstreams"))
    for name, section in upstreams.items():
        kept = {key: value for key, value in as_object(section).items() if _decides_calls(("upstreams", name, key))}
        upstreams[name] = kept | {"url": "http://_"}
    return load_document(document, path.absolute().parent, None, environment, complete=False)


def load_lone_policy(path: Path, policy: Document, environment: Mapping[str, str]) -> Config:
    """Gives one upstream to a policy that has been read from `path`. Raises BadConfig."""
    document = Document(str(path), {"upstreams": {LONE_POLICY: {"policy": path.name, "url": "http://_"}}})
    return load_document(document, path.absolute().parent, None, environment, complete=False, known_policy=policy)


def _decides_calls(location: Location) -> bool:
    """True for a misspelt field too, so that the mistake is still reported."""
    match location:
        case ("upstreams", _, field, *_):
            return field not in SERVER_FIELDS
        case (field, *_):
            return field in _FIELDS_THAT_DECIDE_CALLS or field not in _CONFIG_FIELDS
    return True


def load_document(
    document: Document,
    folder: Path,
    overrides: Overrides | None,
    environment: Mapping[str, str],
    *,
    complete: bool = True,
    known_policy: Document | None = None,
) -> Config:
    """`known_policy` is a policy file that has been read already. Raises BadConfig."""
    if message := _wrong_kind_of_file(set(as_object(document.data))):
        raise BadConfig([Problem(document.name, None, (), message)])
    file = _validate(document, ConfigFile)
    policies = _read_policy_files(document, folder, environment, known_policy)
    problems = [problem for policy, _ in policies.values() for problem in policy.problems]
    if file is None or problems or document.problems:
        raise BadConfig(document.problems + problems)
    config = build_config(document, folder, file, policies, overrides or Overrides(), environment)
    document.problems += soundness.problems(config, complete=complete)
    if document.problems:
        raise BadConfig(document.problems)
    return config


def _wrong_kind_of_file(given: set[str]) -> str | None:
    """The message for a file whose fields show that it is not a gateway's configuration."""
    if "upstreams" in given or given <= _CONFIG_FIELDS:
        return None
    if given & {"mcpServers", "servers"}:
        return "this is a client's config (`onceward init --from FILE` writes the gateway's from it)"
    if given <= Plan.model_fields.keys():
        return "this is a run's plan, and not a policy (`onceward runs plan RUN FILE` checks and declares it)"
    if given <= _POLICY_FIELDS:
        return "this is a policy file (name it under an upstream's `policy`, in the gateway's configuration)"
    return None


def _validate(document: Document, section: type[_Section]) -> _Section | None:
    if not document.readable:
        return None
    try:
        return section.parse(document.data)
    except ValidationError as error:
        for item in error.errors():
            location = _location_as_written(document.data, item)
            if location not in document.unset:
                explanation = EXPLANATIONS.get(item["type"], item["msg"].removeprefix("Value error, "))
                document.complain(location, explanation)
        return None


def _location_as_written(data: Any, item: ErrorDetails) -> Location:
    """The error's location without the parts that a shorthand left out of the file."""
    written: list[str | int] = []
    for part in item["loc"]:
        if (isinstance(data, dict) and part in data) or (isinstance(data, list) and isinstance(part, int)):
            data = cast(Any, data)[part]
            written.append(part)
        elif item["type"] == "missing":
            written.append(part)
    return tuple(written)


def _read_policy_files(
    document: Document, folder: Path, environment: Mapping[str, str], known: Document | None
) -> PolicyFiles:
    """Works from the unchecked values, so that a mistake in the main file does not hide those in the others."""
    files: PolicyFiles = {}
    for upstream, section in as_object(as_object(document.data).get("upstreams")).items():
        entries = as_object(section).get("policy")
        for index, entry in enumerate(entries if isinstance(entries, list) else [entries]):
            if not isinstance(entry, str) or entry in files:
                continue
            try:
                path = _policy_path(entry, folder)
            except ValueError as error:
                document.complain(("upstreams", upstream, "policy", index), str(error))
                continue
            name = entry if entry.startswith(PRESET) else str(Path(document.name).parent / entry)
            policy = known if known and known.path == path else read_document(path, name, environment)
            files[entry] = policy, _validate(policy, PolicyFile) or PolicyFile()
    return files


def _policy_path(entry: str, folder: Path) -> Path:
    if not entry.startswith(PRESET):
        if "\0" in entry or not os.path.isfile(folder / entry):
            raise ValueError(f"there is no file {folder / entry} (a relative path starts at this file's folder)")
        return folder / entry
    name = entry.removeprefix(PRESET)
    presets = {path.stem: path for path in sorted(shipped.folder("policies").glob("*.yaml"))}
    if name not in presets:
        hint = fields.suggestion(name, presets, "the presets are") if presets else "name a policy file instead"
        raise ValueError(f'there is no preset "{name}" ({hint})')
    return presets[name]
