"""Loads onceward.yaml and the policy files that it names, and reports every problem in them at once."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gateway import shipped
from gateway.config import callers, fields, locations, soundness, spending
from gateway.config.config import COMMAND_LINE, SQLITE_PREFIX, Address, Config, Limits, Role, Tls
from gateway.config.document import BadConfig, Document, Location, Problem, contents_of, read_document
from gateway.config.pins import read_pins
from gateway.config.schema import gateway, tools
from gateway.config.upstreams import PolicyFiles, compile_upstream
from gateway.config.webhooks import Webhook
from gateway.features.plans.settings import Plan
from gateway.protocol.jsonvalue import as_object

PRESET = "preset:"
LONE_POLICY = "default"
"""The name of the upstream that a policy file is given when it is loaded by itself."""

_Model = TypeVar("_Model", bound=BaseModel)
_DECIDING = ("upstreams", "budgets", "loops", "prices", "mode")
EXPLANATIONS = {
    "missing": "this field is required",
    "model_type": "expected fields, each written as name: value",
    "dict_type": "expected entries, each written as name: value",
    "tuple_type": "expected a list",
    "too_short": "needs at least one entry",
    "string_type": "expected text",
    "bool_type": "expected true or false",
    "bool_parsing": "expected true or false",
}


@dataclass(frozen=True)
class Overrides:
    """What the command line sets over the file."""

    listen: Address | None = None
    ledger: str | None = None
    allow_anonymous: bool = False


def load_file(path: Path, overrides: Overrides | None = None, environment: Mapping[str, str] = os.environ) -> Config:
    """Raises BadConfig."""
    return load_document(read_document(path, str(path), environment), path.absolute().parent, overrides, environment)


def load_values(
    values: dict[str, Any], overrides: Overrides | None = None, environment: Mapping[str, str] = os.environ
) -> Config:
    """A configuration with no file, from the values that one would hold. Raises BadConfig."""
    return load_document(Document(COMMAND_LINE, values), Path.cwd(), overrides, environment)


def load_access(path: Path | None, environment: Mapping[str, str] = os.environ) -> Config:
    """Only where the gateway and its ledger are, and who operates them: operators lack the other secrets."""
    document = read_document(path, str(path), environment) if path else Document("defaults", {})
    values = as_object(document.data)
    operators = {
        name: {"token": principal["token"], "role": principal["role"]}
        for name, principal in as_object(values.get("principals")).items()
        if str(as_object(principal).get("role")).lower() == Role.OPERATOR
        and principal.get("token")
        and ("principals", name, "token") not in document.unset
    }
    cert = as_object(values.get("tls")).get("cert")
    tls = Tls(path.absolute().parent / cert, Path()) if path and isinstance(cert, str) else None
    kept = {name: values[name] for name in ("listen", "ledger", "retention") if name in values}
    document.problems = [item for item in document.problems if not item.location or item.location[0] in kept]
    document.data = kept | {
        "principals": operators,
        "allow_anonymous": True,
        "upstreams": {"none": {"url": "http://_"}},
    }
    document.path = None
    return replace(
        load_document(document, path.absolute().parent if path else Path.cwd(), None, environment),
        upstreams={},
        tls=tls,
    )


def is_policy_file(path: Path) -> bool:
    """Whether it holds `default` and `tools` alone, or is a preset's name, rather than a gateway's configuration."""
    given = set(as_object(read_document(path, str(path), {}).data))
    has_rules = not given.isdisjoint(tools.PolicyFile.model_fields)
    return str(path).startswith(PRESET) or (has_rules and given.isdisjoint(gateway.ConfigFile.model_fields))


def load_rules(path: Path, environment: Mapping[str, str] = os.environ) -> Config:
    """Only what decides calls, so that no secret is needed. A policy file is one upstream's. Raises BadConfig."""
    if is_policy_file(path):
        document = Document(str(path), {"upstreams": {LONE_POLICY: {"policy": path.name}}})
    else:
        document = read_document(path, str(path), environment)
        document.problems = [problem for problem in document.problems if _decides_calls(problem.location)]
        document.path = None
    if isinstance(document.data, dict):
        document.data = {name: value for name, value in document.data.items() if _decides_calls((name,))}
    upstreams = as_object(as_object(document.data).get("upstreams"))
    for name, section in upstreams.items():
        kept = {key: value for key, value in as_object(section).items() if _decides_calls(("upstreams", name, key))}
        upstreams[name] = kept | {"url": "http://_"}
    return load_document(document, path.absolute().parent, None, environment, whole=False)


def _decides_calls(location: Location) -> bool:
    """A misspelt field counts as one that does, so that it is still reported."""
    match location:
        case ("upstreams", _, field, *_):
            return field not in ("url", "headers", "oauth", "ca", "command", "env", "cwd")
        case (field, *_):
            return field in _DECIDING or field not in gateway.ConfigFile.model_fields
    return True


def load_document(
    document: Document, folder: Path, overrides: Overrides | None, environment: Mapping[str, str], *, whole: bool = True
) -> Config:
    overrides = overrides or Overrides()
    if other := _other_kind(set(as_object(document.data))):
        raise BadConfig([Problem(document.name, None, (), other)])
    file = _validate(document, gateway.ConfigFile)
    policies = _read_policy_files(document, folder, environment)
    problems = [problem for policy, _ in policies.values() for problem in policy.problems]
    if file is None or problems or document.problems:
        raise BadConfig(document.problems + problems)
    pins_file = folder / (file.pins or f"{Path(document.name).stem if document.path else 'onceward'}.pins.json")
    pins_then, sources = contents_of(pins_file), [document, *(policy for policy, _ in policies.values())]
    pinned = read_pins(pins_file, document.problems) if document.path else {}
    allowance = spending.allowance(file)
    upstreams = {
        name: compile_upstream(document, folder, file, name, policies, pinned.get(name, {})) for name in file.upstreams
    }
    chosen = _anchored(overrides.ledger, Path.cwd()) if overrides.ledger else _anchored(file.ledger, folder)
    config = Config(
        folder=folder,
        listen=overrides.listen or file.listen,
        ledger=chosen or locations.default_ledger(folder, upstreams.values()),
        ledger_is_default=chosen is None,
        source=COMMAND_LINE if document.path is None else "" if chosen else str(folder.resolve() / document.path.name),
        token_file=locations.token_file(folder, chosen),
        ledger_keys=callers.ledger_keys(document, environment),
        retention=file.retention,
        principals=callers.principals(document, file, environment),
        allow_anonymous=file.allow_anonymous or overrides.allow_anonymous,
        allowed_origins=frozenset(origin.lower() for origin in file.allowed_origins),
        allowed_hosts=frozenset(host.lower() for host in file.allowed_hosts),
        stop_grace=file.stop_grace,
        allowance=allowance,
        allowances=spending.allowances(file, allowance),
        loops=file.loops.rule if file.loops else None,
        run_per_session=file.run_per_session,
        sensitive=file.sensitive,
        webhooks=_webhooks(document, folder, file),
        upstreams=upstreams,
        limits=Limits(**file.limits.model_dump()),
        jwt=callers.jwt(document, folder, file),
        tls=callers.tls(document, folder, file),
        public_url=file.public_url.rstrip("/") if file.public_url else None,
        pins_file=pins_file,
        files={source.path: source.contents for source in sources if source.path} | {pins_file: pins_then},
    )
    callers.check_exposure(document, config)
    document.problems += soundness.problems(config, whole=whole)
    if document.problems:
        raise BadConfig(document.problems)
    return config


def _other_kind(given: set[str]) -> str | None:
    """What a file is, if its fields are those of another kind than a gateway's configuration."""
    if "upstreams" in given or given <= gateway.ConfigFile.model_fields.keys():
        return None
    if given & {"mcpServers", "servers"}:
        return "this is a client's config (`onceward init --from FILE` writes the gateway's from it)"
    if given <= Plan.model_fields.keys():
        return "this is a run's plan, and not a policy (`onceward runs plan RUN FILE` checks and declares it)"
    if given <= tools.PolicyFile.model_fields.keys():
        return "this is a policy file (name it under an upstream's `policy`, in the gateway's configuration)"
    return None


def _webhooks(document: Document, folder: Path, file: gateway.ConfigFile) -> tuple[Webhook, ...]:
    webhooks: dict[str, Webhook] = {}
    for index, section in enumerate(file.webhooks):
        if section.url in webhooks:
            document.complain(("webhooks", index, "url"), "this URL is listed twice (give one entry all its events)")
        ca = document.existing(folder, section.ca, ("webhooks", index, "ca")) if section.ca else None
        webhooks[section.url] = Webhook(section.url, section.secret, frozenset(section.events), ca)
    return tuple(webhooks.values())


def _validate(document: Document, model: type[_Model]) -> _Model | None:
    if not document.readable:
        return None
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        for item in error.errors():
            location = _as_written(document.data, item)
            if location not in document.unset:
                explanation = EXPLANATIONS.get(item["type"], item["msg"].removeprefix("Value error, "))
                document.complain(location, explanation)
        return None


def _as_written(data: Any, item: ErrorDetails) -> Location:
    """The error's location without the parts that a shorthand left out of the file."""
    written: list[str | int] = []
    for part in item["loc"]:
        if (isinstance(data, dict) and part in data) or (isinstance(data, list) and isinstance(part, int)):
            data = cast(Any, data)[part]
            written.append(part)
        elif item["type"] == "missing":
            written.append(part)
    return tuple(written)


def _read_policy_files(document: Document, folder: Path, environment: Mapping[str, str]) -> PolicyFiles:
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
            policy = read_document(path, name, environment)
            files[entry] = policy, _validate(policy, tools.PolicyFile) or tools.PolicyFile()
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


def _anchored(ledger: str | None, folder: Path) -> str | None:
    if ledger is None or not ledger.startswith(SQLITE_PREFIX):
        return ledger
    return SQLITE_PREFIX + str(folder / Path(ledger.removeprefix(SQLITE_PREFIX)).expanduser())
