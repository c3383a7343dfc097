"""Writes edits to a configuration and its policy files, once it is known that they load."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from gateway.config.document import BadConfig, read_document
from gateway.config.load import load_document
from gateway.protocol.jsonvalue import as_object
from gateway.tools.authoring.yaml_editing import YamlFile
from gateway.tools.file_saving import save_edit
from gateway.tools.input_files import BadInput


def save_config(config: Path, files: Iterable[YamlFile], environment: Mapping[str, str] = os.environ) -> list[Path]:
    """Writes the files that were edited, and names them. Raises BadInput, and writes none, unless `config` loads."""
    edited = [file for file in files if file.contents != file.original]
    try:
        _load_copies(config, edited, environment)
    except BadConfig as error:
        raise BadInput(f"nothing was written, because {config} would not load:\n{error}") from None
    for file in edited:
        if not os.access(file.path, os.W_OK):
            raise BadInput(f"{file.path}: the file is read-only, so nothing was written")
        if YamlFile(file.path).original != file.original:
            raise BadInput(f"{file.path}: the file has just been changed, so nothing was written (run this again)")
    for file in edited:
        save_edit(file.path, file.contents)
    return [file.path for file in edited]


def _load_copies(config: Path, edited: list[YamlFile], environment: Mapping[str, str]) -> None:
    """Loads the configuration with a copy in place of each edited file. Raises BadConfig."""
    folder = config.absolute().parent
    with tempfile.TemporaryDirectory() as scratch:
        copies = {file.path.resolve(): Path(scratch, f"{n}-{file.path.name}") for n, file in enumerate(edited)}
        for file in edited:
            copies[file.path.resolve()].write_bytes(file.contents)
        document = read_document(copies.get(config.resolve(), config), str(config), environment)
        document.path = config.absolute()
        for section in map(as_object, as_object(as_object(document.data).get("upstreams")).values()):
            if named := section.get("policy"):
                entries = named if isinstance(named, list) else [named]
                section["policy"] = [str(copies.get((folder / str(entry)).resolve(), entry)) for entry in entries]
        load_document(document, folder, None, environment)
