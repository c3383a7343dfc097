"""Loads a whole configuration where its secrets are not at hand, as in a review or in CI. It cannot be served."""

import contextlib
import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from gateway.config.config import Config
from gateway.config.document import Document, Location, read_document
from gateway.config.load import is_policy, load_document, load_lone_policy
from gateway.config.sections import SERVER_FIELDS, ConfigFile

# Tried in turn, until the field takes one. The mark is the same wherever the same variables are named.
_STAND_INS = ("unset-{mark}", "https://{mark}.invalid", "sqlite:///{mark}.db", "127.0.0.1:8484")
_UNSET = re.compile(r"the variable (\w+) is not set")


class ReviewedConfig(NamedTuple):
    config: Config
    unset: list[str]
    """The variables whose values were made up."""
    is_lone_policy: bool = False
    """The file holds only rules, and the one upstream was made up."""


class _DocumentElsewhere(Document):
    def existing_path(self, folder: Path, given: str, location: Location) -> Path:
        """A key and its certificate are only where the gateway runs, and a path that was made up is nowhere."""
        if location[0] == "tls" or location in self.unset:
            return folder / given
        return super().existing_path(folder, given, location)


def load_without_secrets(path: Path, environment: Mapping[str, str] = os.environ) -> ReviewedConfig:
    """Takes a policy file too. A variable in a rule, a budget or a grant must still be set. Raises BadConfig."""
    document = _DocumentElsewhere(**vars(read_document(path, str(path), environment)))
    if is_policy(document):
        return ReviewedConfig(load_lone_policy(path, document, environment), [], is_lone_policy=True)
    excused = {
        problem: unset[1]
        for problem in document.problems
        if (unset := _UNSET.match(problem.text)) and problem.location and not _is_policy(problem.location)
    }
    document.problems = [problem for problem in document.problems if problem not in excused]
    refused = _put_stand_ins(document, {problem.location for problem in excused})
    document.problems += [problem for problem in excused if problem.location in refused]
    config = load_document(document, path.absolute().parent, None, environment)
    return ReviewedConfig(config, sorted(set(excused.values())))


def _is_policy(location: Location) -> bool:
    match location:
        case ("upstreams", _, field, *_):
            return field not in SERVER_FIELDS
        case ("principals", _, field, *_):
            return field not in ("token", "subject")
        case ("jwt", field, *_):
            return field in ("upstreams", "tools")
    return location[0] in ("sensitive", "pins")


def _put_stand_ins(document: Document, locations: set[Location]) -> set[Location]:
    """Returns the locations that took none. Their fields hold no secret, but a number or a choice."""
    marks = {}
    for location in locations:
        # A value that a YAML merge has overridden is no longer there.
        with contextlib.suppress(LookupError, TypeError):
            if isinstance(written := document.value_at(location), str) and "${" in written:
                marks[location] = hashlib.sha256(written.encode(errors="replace")).hexdigest()[:32]
    refused = set(marks)
    for stand_in in _STAND_INS if refused else ():
        for location in refused:
            document.value_at(location[:-1])[location[-1]] = stand_in.format(mark=marks[location])
        try:
            ConfigFile.parse(document.data)
        except ValidationError as error:
            refused &= {item["loc"][:length] for item in error.errors() for length in range(len(item["loc"]) + 1)}
        else:
            return set()
    return refused
