"""Finds and erases what the call log captured of a subject: reads, writes and refused calls alike."""

from sqlalchemy import bindparam, select, update

from gateway.core.identity import Intent
from gateway.db.sql import Row, Statement, Transaction
from gateway.db.tables.runs import calls, runs
from gateway.features.erasure.rules import TAGS
from gateway.features.erasure.search_store import Pages, SubjectSearch
from gateway.protocol import jsonvalue

_READ = ("run", "upstream", "tool", "content", "operation", "sealed_by", "captured")
PAGES = Pages(
    select(*(calls.c[name] for name in _READ), runs.c.principal, runs.c.name, runs.c.named).select_from(
        calls.join(runs)
    ),
    [calls.c.id],
    200,
)
_FORGET = Statement(update(calls).where(calls.c.id == bindparam("id")).values(sealed_by=None, captured=None))


def look(search: SubjectSearch, tx: Transaction, row: Row) -> int | None:
    """The call's id, if its capture is to go. Nothing depends on a capture, so naming the subject is enough."""
    run, upstream, tool, content, operation, sealed_by, stored, principal, run_name, named, call = row
    if stored is None:
        return None
    data = tx.keys.open(sealed_by, stored, f"{run}/call")
    captured = jsonvalue.decode(data, lenient=True) if data else {}
    tags, arguments = bytes.fromhex(captured.get(TAGS, "")), captured.get("arguments")
    is_subjects = search.subject.is_among(tags, content)
    if not is_subjects and isinstance(arguments, dict):
        intent = Intent(principal, upstream, tool, arguments, run_name if named else None)
        is_subjects = bool(search.is_about_subject(search.config.upstreams.get(upstream), intent))
    if is_subjects:
        search.runs.add(run)
    # A call about someone else may only have been held back by the subject's operation.
    repeats_it = operation in search.operations and not (tags and captured.get("result") is None)
    return int(call) if is_subjects or repeats_it or search.subject.is_surely_named_in(captured) else None


def forget(tx: Transaction, call: int) -> int:
    return tx.run(_FORGET, id=call)
