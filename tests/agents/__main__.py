"""Runs these tests where nothing can call home: `python -m tests.agents [PYTEST ARGUMENTS]`.

It downloads the clients, and then runs pytest in a network namespace that has only loopback. The tests' processes have
a namespace of their own too, so none outlives them.
"""

import os
import sys

from tests.agents.clients import node_modules

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# With a command after it, the shell does not become pytest. It stays as process 1, and collects orphans.
WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "external", "-o", "testpaths=tests/agents"]

node_modules()
os.execvp(ISOLATED[0], [*ISOLATED, *WITH_LOOPBACK, *PYTEST, *sys.argv[1:]])
