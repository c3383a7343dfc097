"""Runs these tests where nothing can call home: `python -m tests.agents [PYTEST ARGUMENTS]`.

It downloads the clients, and then runs pytest in a network namespace that has only loopback. The tests' processes have
a namespace of their own too, so none outlives them.
"""

import sys

from bench import isolation
from tests.agents.clients import node_modules

OWN_PROCESSES = ["--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
# With a command after it, the shell does not become pytest. It stays as process 1, and collects orphans.
UNDER_A_SHELL = ["sh", "-c", '"$@"; exit $?', "sh"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "external", "-o", "testpaths=tests/agents"]

node_modules()
isolation.become([*UNDER_A_SHELL, *PYTEST, *sys.argv[1:]], OWN_PROCESSES)
