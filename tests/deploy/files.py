"""Reads the deployment files, and finds the programs that check them."""

import os
import shutil

import pytest
from ruamel.yaml import YAML

from gateway.config.load import load_file
from tests.external.programs import CHECKOUT

DEPLOY = CHECKOUT / "deploy"
CACHE = CHECKOUT / ".cache"
VOLUME = "/var/lib/onceward"
CLOSING_SECONDS = 15
"""What a platform must allow beyond `stop_grace`, for the gateway to close its connections and its ledger."""

_FROM_CONDA = "micromamba create -y -p .cache/deploy-tools -c conda-forge kubernetes-helm docker-compose"
_HOW_TO_GET = {"helm": _FROM_CONDA, "docker-compose": _FROM_CONDA}


def program(name):
    folders = [os.environ.get("PATH", ""), *map(str, sorted(CACHE.glob("*/bin")))]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    how = _HOW_TO_GET.get(name, f"apt-get install {name}")
    return pytest.fail(f"this test needs {name} on the PATH or in .cache/*/bin: {how}", pytrace=False)


def read_yaml(text):
    return YAML(typ="safe", pure=True).load(text)


def by_kind(text):
    objects = [found for found in YAML(typ="safe", pure=True).load_all(text) if found]
    kinds = {found["kind"]: found for found in objects}
    assert len(kinds) == len(objects)
    return kinds


def gateway_config(config_map, folder, environment):
    path = folder / "onceward.yaml"
    path.write_text(config_map["data"]["onceward.yaml"])
    return load_file(path, environment=environment)
