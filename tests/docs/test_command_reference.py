"""commands.md lists each command with exactly its options, and --help answers without the server."""

import re
import subprocess
import sys

import typer

from gateway.cli.main import app
from tests.docs.test_manual import page, quoted

SHARED = {"--config", "--json"}
ROWS = [[cell.strip() for cell in row.split("|")] for row in re.findall(r"^\|(.*)\|$", page("commands"), re.M)]


def commands(command, words=()):
    if not hasattr(command, "commands"):
        yield " ".join(words), {name for it in command.params for name in it.opts if name.startswith("--")}
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, word))


OFFERED = dict(commands(typer.main.get_command(app)))


def options_in(cell):
    """A command with many has them in the tables of the page that the cell links to, from that heading on."""
    if link := re.fullmatch(r"\[.*\]\((\w+)\.md#(.*)\)", cell):
        text = re.split(rf"^#+ {link[2].replace('-', ' ')}\n", page(link[1]), flags=re.M | re.I)[1]
        table = r"^\| (?:Option|Threshold) \|.*?\n\n"
        tables = re.findall(table, text, re.M | re.S)
        kept = tables[:1] + [it for it in tables[1:2] if it.startswith("| Threshold")]
        cell = " ".join(re.findall(r"^\|([^|]*)\|", "".join(kept), re.M))
    return set(re.findall(r"--[a-z][a-z-]*", cell)) - SHARED


def test_each_command_is_listed_with_its_options():
    listed = {
        name.strip(): options_in(row[2]) for row in ROWS for name in re.findall(r"(?:^|, )`([a-z][a-z ]*)", row[0])
    }
    assert listed == {name: options - SHARED for name, options in OFFERED.items()}


def test_commands_that_lack_a_shared_option_are_listed():
    for option in SHARED:
        (row,) = (row for row in ROWS if option in quoted(row[0]))
        assert quoted(row[2]) == {name for name, options in OFFERED.items() if option not in options}


def test_no_help_loads_the_server():
    script = (
        "import sys\n"
        "from gateway.cli.main import app\n"
        "for words in sys.argv[1:]:\n"
        "    app([*words.split(), '--help'], prog_name='onceward', standalone_mode=False)\n"
        "print(*sys.modules, file=sys.stderr)\n"
    )
    done = subprocess.run([sys.executable, "-c", script, "", *OFFERED], capture_output=True, text=True, check=True)
    assert done.stdout.count("Usage: onceward") == len(OFFERED) + 1
    assert not {"gateway.server", "mcp", "uvicorn", "starlette", "sqlalchemy"} & set(done.stderr.split())
