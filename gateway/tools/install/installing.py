"""Plans what `install` changes, and carries that out."""

import contextlib
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from gateway.config.config import UpstreamConfig
from gateway.config.credentials import names_a_secret
from gateway.connect import gateways
from gateway.protocol.jsonvalue import JsonObject, as_object
from gateway.tools.authoring.initial_config import GATEWAY_URLS
from gateway.tools.clients import wrapping
from gateway.tools.clients.entries import BEARER_FIELD, HEADER_VARIABLES_FIELD, Entry
from gateway.tools.clients.files import ClientFile, read_client_file
from gateway.tools.clients.wrapping import ConnectCommand
from gateway.tools.input_files import BadInput
from gateway.tools.install import finding, trial, uninstalling
from gateway.tools.install.client_servers import lone_upstream
from gateway.tools.install.finding import Found
from gateway.tools.install.policy import PersonalPolicy, plain_url, upstreams_in
from gateway.tools.install.record import Edit, Record
from gateway.tools.install.trial import Failure
from gateway.tools.install.undoing import reverse_patch

SignInCheck = Callable[[UpstreamConfig], bool]


@dataclass(frozen=True)
class EntryChange:
    entry: Entry
    upstream: str
    fields: JsonObject = field(repr=False)


@dataclass
class Installation:
    policy: PersonalPolicy
    changes: list[EntryChange] = field(default_factory=list)
    kept: list[tuple[Entry, Failure]] = field(default_factory=list)
    sign_ins: list[tuple[Entry, str]] = field(default_factory=list)
    """Kept until the user has signed in to the upstream named."""


def fault_of(connection: ConnectCommand) -> str | None:
    """Why an entry that runs `connect` cannot start any more, as after Onceward has moved."""
    if os.path.isabs(connection.program) and not shutil.which(connection.program):
        return f"{connection.program} is gone"
    if (
        connection.config
        and connection.config.is_absolute()
        and connection.upstream not in upstreams_in(connection.config)
    ):
        return f"{connection.config} has no upstream {connection.upstream}"
    return None


def is_up_to_date(entry: Entry, record: Record) -> bool:
    """Whether the entry runs `connect`, and still names each of its variables to it: only those pick the account."""
    if (connection := wrapping.connect_command_of(entry)) is None or fault_of(connection):
        return False
    if not (connection.command and record.edit_of(entry)):
        return True
    named = {value for option, value in connection.options if option == "--env"}
    with contextlib.suppress(ValueError):
        return named >= {*entry.env, *entry.passed_variables}
    return True


def obstacle(entry: Entry, found: Found) -> str | None:
    """Why `install` leaves an unprotected entry alone without trying its server."""
    if wrapping.connect_command_of(direct := wrapping.direct(entry)):
        return "it runs onceward connect, and does not name its server"
    if (direct.url or "").startswith(GATEWAY_URLS):
        return "it already goes to a gateway that `onceward serve` runs"
    return finding.why_not_editable(direct, found)


def make_plan(
    entries: Sequence[Entry], found: Found, record: Record, ask: trial.Ask, lacks_sign_in: SignInCheck
) -> Installation:
    """Starts the entries' servers, and changes nothing. Raises BadConfig."""
    plan, candidates = Installation(PersonalPolicy(gateways.personal_file(), record)), []
    for entry in entries:
        direct = record.direct(entry)
        if why := obstacle(entry, found):
            plan.kept.append((entry, Failure(why)))
        elif (upstream := _may_be_signed_in_to(direct, plan.policy)) and lacks_sign_in(upstream):
            plan.sign_ins.append((entry, plan.policy.add(direct, {})))
        else:
            candidates.append(direct)
    for entry, result in zip(candidates, trial.try_entries(candidates, plan.policy, ask), strict=True):
        if isinstance(result, Failure):
            plan.kept.append((entry, result))
        else:
            name = plan.policy.add(entry, result)
            plan.changes.append(
                EntryChange(entry, name, wrapping.wrapped(entry, trial.connect_command(name, plan.policy.path)))
            )
    return plan


def _may_be_signed_in_to(entry: Entry, policy: PersonalPolicy) -> UpstreamConfig | None:
    """The entry's server, if the entry has no credential for it, so that its client may hold a sign-in instead.

    Such a server may list its tools to anyone, and `connect` would then quietly sign the user out.
    """
    headers = (
        *as_object(entry.fields.get(entry.client.headers_field)),
        *as_object(entry.fields.get(HEADER_VARIABLES_FIELD)),
    )
    has_credential = entry.fields.get(BEARER_FIELD) or any(map(names_a_secret, headers))
    if has_credential or entry.fields.get("oauth") is False or not (url := plain_url(entry)):
        return None
    return policy.upstream_at(entry.name, url) or lone_upstream("server", url=url)


def carry_out(plan: Installation, record: Record) -> list[str]:
    """Gives a message for each change that could not be made. Raises BadInput or OSError before it edits any client.

    Each file is replaced in one step, and only after what it depends on. So a crash at any point breaks no client.
    """
    plan.policy.save()
    if plan.changes:
        _require_a_working_gateway(plan.policy)
    problems: list[str] = []
    for path in dict.fromkeys(change.entry.file for change in plan.changes):
        try:
            # A running client may have written to its file while the servers were tried.
            before = file = read_client_file(path)
            for change in (change for change in plan.changes if change.entry.file == path):
                try:
                    file = _changed(file, change, record)
                except ValueError as error:
                    problems.append(f"{path}: {change.entry.name} was left as it is, because {error}")
            record.save()
            file.save_over(before)
        except BadInput as error:
            problems.append(str(error))
    return problems


def _require_a_working_gateway(policy: PersonalPolicy) -> None:
    """The servers were tried with a scratch ledger, and the user's own may be one that cannot be opened."""
    if gateways.find(policy.path) is None:
        try:
            gateways.start(policy.path)
        except gateways.NoGateway as error:
            raise BadInput(f"no client was changed, because the gateway does not start: {error}") from None
        gateways.stop(policy.path)


def _changed(file: ClientFile, change: EntryChange, record: Record) -> ClientFile:
    """Raises ValueError."""
    entry = change.entry
    file = uninstalling.restored(file, entry.keys, record)
    if file.at(entry.keys) != entry.fields:
        raise ValueError("it has just been edited (run this again)")
    changed = file.with_entry(entry.keys, change.fields)
    undo = reverse_patch(file.text, changed.text)
    record.add(entry, Edit(str(entry.file), entry.keys, change.upstream, wrapping.outline(entry), undo))
    return changed
