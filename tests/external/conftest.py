"""Downloads the official SDKs and the conformance suite into .cache/, on first use."""

import fcntl
import hashlib
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from tests.external.programs import CHECKOUT, new_venv, run

NODE = 22
PYTHON_SDK_1 = "1.30.0"
FIXTURE_SERVER_SDK = "2.4.1"


def cached(name, recipe, fill):
    """A folder that `fill` has filled, afresh if `recipe` has changed or the last try was cut short."""
    folder = CHECKOUT / ".cache" / name
    stamp, digest = folder / ".ready", hashlib.sha256(recipe.encode()).hexdigest()
    folder.parent.mkdir(exist_ok=True)
    # Targets that run at the same time may need the same download.
    with folder.with_name(f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (stamp.exists() and stamp.read_text() == digest):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            stamp.write_text(digest)
    return folder


def npm_install(name, manifest):
    """The node_modules folder for a package.json with this text."""

    def install(folder):
        (folder / "package.json").write_text(manifest)
        run("npm", "install", "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund", cwd=folder)

    return cached(name, manifest, install) / "node_modules"


def fastmcp_python(version):
    wanted = f"fastmcp-slim[server]=={version}"
    recipe = f"{sys.version}\n{CHECKOUT}\n{wanted}"
    return cached(f"fastmcp-{version}", recipe, lambda folder: new_venv(folder, wanted)) / "bin/python"


@pytest.fixture(scope="session")
def node_modules():
    version = run("node", "--version").strip()
    if int(version.removeprefix("v").partition(".")[0]) < NODE:
        pytest.fail(f"this test needs Node {NODE} or later, and the node on PATH is {version}", pytrace=False)
    return npm_install("npm", Path(__file__).with_name("package.json").read_text())


@pytest.fixture(scope="session")
def node(node_modules):
    """The command that runs a CommonJS script with the TypeScript SDK in reach."""
    return ["env", f"NODE_PATH={node_modules}", "node"]


@pytest.fixture(scope="session")
def python_with_sdk_1():
    # The two SDKs share most dependencies, so the project's pins keep this environment steady too.
    pins = [pin for pin in (CHECKOUT / "requirements.txt").read_text().splitlines() if not pin.startswith("mcp==")]
    constraints = "\n".join([*pins, f"mcp=={PYTHON_SDK_1}"])

    def install(folder):
        (folder / "constraints.txt").write_text(constraints)
        new_venv(folder, "--constraint", "constraints.txt", "mcp")

    return cached("python-sdk-1", f"{sys.version}\n{CHECKOUT}\n{constraints}", install) / "bin/python"


@pytest.fixture(scope="session")
def fixture_server_source():
    """The conformance suite's server is in the SDK's source distribution only."""

    def download(folder):
        options = ["--quiet", "--no-deps", "--no-binary", "mcp", "--dest", folder]
        run(sys.executable, "-m", "pip", "download", *options, f"mcp=={FIXTURE_SERVER_SDK}")
        root = f"mcp-{FIXTURE_SERVER_SDK}"
        with tarfile.open(folder / f"{root}.tar.gz") as archive:
            source = archive.extractfile(f"{root}/examples/servers/everything-server/mcp_everything_server/server.py")
            (folder / "server.py").write_bytes(source.read())

    return cached("fixture-server", FIXTURE_SERVER_SDK, download) / "server.py"
