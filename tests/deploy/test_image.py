"""The Dockerfile builds, and its image works. This needs root on Debian, but no container engine and no registry."""

import json
import os
import platform
import re
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.deploy.files import CACHE, VOLUME, program
from tests.external.programs import CHECKOUT, run

pytestmark = [pytest.mark.external, pytest.mark.timeout(1200)]

CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
USER = 10001
# Where the sidecar's Compose file mounts a second volume. The image must work without it.
WITNESSES = "/var/cache/onceward"


def debian_root():
    """This machine's release, from its own mirror. It stands in for the slim Python image, and is kept for reuse."""
    root = CACHE / "debian-root"
    if not root.is_dir():
        release = platform.freedesktop_os_release().get("VERSION_CODENAME")
        only = (f"Release: {release}", "Component: main")
        mirrors = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)", *only).split()
        assert mirrors, f"apt has no source for the main component of {release}"
        CACHE.mkdir(exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix="debian-draft-", dir=CACHE)) / "root"
        packages = "--include=python3,python3-venv,ca-certificates"
        run(program("debootstrap"), "--variant=minbase", packages, release, draft, mirrors[0])
        draft.rename(root)
        draft.parent.rmdir()
    return root


@pytest.fixture(scope="module")
def buildah():
    """The command, with a store of its own that holds the image `onceward`."""
    if os.geteuid() != 0:
        pytest.fail("this test needs root, for debootstrap and chroot", pytrace=False)
    with tempfile.TemporaryDirectory(prefix="onceward-images-") as store, pytest.MonkeyPatch.context() as patch:
        patch.setenv("BUILDAH_ISOLATION", "chroot")
        command = (program("buildah"), "--storage-driver=vfs", f"--root={store}/root", f"--runroot={store}/run")
        run(*command, "from", "--name", "base", "scratch")
        run(*command, "copy", "base", debian_root(), "/")
        # So that pip trusts whatever this machine trusts.
        run(*command, "copy", "base", os.path.realpath(ssl.get_default_verify_paths().cafile), CERTIFICATES)
        run(*command, "config", "--env", f"PIP_CERT={CERTIFICATES}", "base")
        run(*command, "commit", "--rm", "--format=docker", "base", "base")
        # The OCI format has no place for a health check.
        options = ("--format=docker", "--pull-never", "--build-arg=BASE=localhost/base", "--tag=onceward")
        run(*command, "build", *options, CHECKOUT)
        yield command


@pytest.fixture(scope="module")
def image(buildah):
    return json.loads(run(*buildah, "inspect", "--type=image", "onceward"))["Docker"]["config"]


@pytest.fixture(scope="module")
def container(buildah):
    """buildah cannot mount a root read-only, so this takes away every place in it that the user could write to."""
    name = run(*buildah, "from", "--pull-never", "onceward").strip()
    root = run(*buildah, "mount", name).strip()
    run("find", root, "-type", "d", "-perm", "-o+w", "-exec", "chmod", "o-w", "{}", "+")
    run("chmod", "u-w", root + WITNESSES)
    return name


@pytest.fixture
def volume(tmp_path):
    folder = tmp_path / "volume"
    folder.mkdir()
    shutil.chown(folder, USER, USER)
    return folder


@pytest.fixture
def inside(buildah, container, volume):
    def command(*arguments, options=()):
        return [*buildah, "run", f"--volume={volume}:{VOLUME}", *options, container, "--", *arguments]

    return command


def test_user_is_not_root_and_can_write_only_to_the_volume(buildah, container, image, inside):
    assert image["User"] == f"{USER}:{USER}"
    assert list(image["Volumes"]) == [VOLUME]
    assert run(*inside("id", "--user")).strip() == str(USER)
    closed = ("-type", "d", "!", "-readable", "-prune")
    writable = run(*inside("find", "/", "-xdev", *closed, "-o", "-type", "d,f", "-writable", "-print")).split()
    assert [path for path in writable if not path.startswith("/dev")] == [VOLUME]
    # A new volume takes its owner from its folder.
    root = run(*buildah, "mount", container).strip()
    assert [Path(root + folder).stat().st_uid for folder in (VOLUME, WITNESSES)] == [USER, USER]


def test_demo_runs(image, inside):
    printed = run(*inside(*image["Entrypoint"], "demo"))
    directly, through_the_gateway, *_ = re.findall(r"shop's books +(\d+) charge", printed)
    assert (directly, through_the_gateway) == ("2", "1"), printed


def test_postgres_driver_is_there(inside):
    assert run(*inside("python3", "-c", "import psycopg; print(psycopg.pq.__impl__)")).strip() == "binary"


def test_health_check_follows_the_gateway(image, inside, volume, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = tmp_path / "settings"
    settings.mkdir()
    (settings / "onceward.yaml").write_text(
        f"listen: {address}\nledger: sqlite:///{VOLUME}/onceward.db\nupstreams: {{idle: {{url: 'http://{address}/x'}}}}"
    )
    options = (f"--env=ONCEWARD_URL=http://{address}", f"--volume={settings}:/etc/onceward:ro")
    _, *check = image["Healthcheck"]["Test"]

    def healthy():
        return subprocess.run(inside(*check, options=options), stdin=subprocess.DEVNULL).returncode == 0

    assert not healthy()
    serve = inside(*image["Entrypoint"], *image["Cmd"], options=options)
    with subprocess.Popen(serve, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as gateway:
        log = []
        for line in gateway.stderr:
            log.append(line)
            if '"serving"' in line:
                break
        assert log and '"serving"' in log[-1], "".join(log)
        try:
            assert healthy()
            assert "No operations yet" in run(*inside("onceward", "ops", "list", options=options))
        finally:
            # A chroot has no process ids of its own.
            os.kill(json.loads(log[-1])["pid"], signal.SIGTERM)
        assert gateway.wait(60) == 0
    assert not healthy()
    assert (volume / "onceward.db").stat().st_uid == USER
