PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# More than the cores, since tests also wait: for timeouts, leases and the disk.
WORKERS ?= 5
PARALLEL := -n $(WORKERS) --dist worksteal
# Each process that a test starts would compile the gateway again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint format pins simulate faults chaos scale bench growth soak
.PHONY: test-tools test-postgres test-conformance test-clients test-servers test-frameworks test-install test-bench test-deploy
.PHONY: test-console test-drill test-runs test-trajectories test-image test-ledger test-sabotage test-agents

install: $(READY)

$(READY): requirements-dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Onceward needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	@touch $@

demo: $(READY)
	@$(BIN)/onceward demo

# The commands and programs beside the gateway, and the pages and routes for its operators.
BESIDE := agents authoring bench cli client connect demo deploy docs drill external install presets reliability
OPERATOR := api chat console erasure learning runs telemetry
without = $(addprefix --ignore=tests/,$(1))

test: $(READY)
	$(BIN)/pytest -q $(PARALLEL) $(call without,$(BESIDE) $(OPERATOR))

test-tools: $(READY)
	$(BIN)/pytest -q $(PARALLEL) $(addprefix tests/,$(BESIDE) $(OPERATOR))

# The gateway's and the operators' tests, on a real PostgreSQL server that they start. It needs initdb, pg_ctl and pg_dump.
test-postgres: $(READY)
	$(BIN)/pytest -q $(PARALLEL) --postgres $(call without,$(BESIDE) upstreams)
	$(BIN)/pytest -q -m external --postgres tests/ledger/test_last_release.py tests/ledger/test_replicas.py \
		tests/ledger/test_clock_steps.py::test_step_forward_frees_no_write_and_ends_no_window_on_any_replica

# docs/evidence.md says what each of these needs.
EXTERNAL := $(BIN)/pytest -q -m external

test-conformance: $(READY)
	$(EXTERNAL) tests/external/test_conformance.py

test-clients: $(READY)
	$(EXTERNAL) tests/external/test_sdks.py tests/external/test_nginx.py tests/pipeline tests/upstreams tests/learning

test-servers: $(READY)
	$(EXTERNAL) tests/external/test_real_servers.py tests/external/test_init.py tests/connect

test-frameworks: $(READY)
	$(EXTERNAL) tests/external/test_frameworks.py tests/external/test_usage_export.py \
		tests/external/test_fastmcp.py tests/external/test_pydantic_ai.py tests/external/test_other_tools.py

test-agents: $(READY)
	$(BIN)/python -m tests.agents

test-console: $(READY)
	$(EXTERNAL) tests/console
	$(EXTERNAL) --postgres tests/console/test_slips.py tests/console/test_browser.py -k "not axe"

test-drill: $(READY)
	$(EXTERNAL) tests/drill tests/demo

test-runs: $(READY)
	$(EXTERNAL) tests/runs tests/checks

test-ledger: $(READY)
	$(EXTERNAL) tests/ledger tests/api

test-install: $(READY)
	$(EXTERNAL) tests/external/test_install.py tests/install

test-sabotage: $(READY)
	$(EXTERNAL) tests/simulator

test-bench: $(READY)
	$(EXTERNAL) tests/bench

test-trajectories: $(READY)
	$(EXTERNAL) tests/authoring tests/reliability

test-deploy: $(READY)
	$(EXTERNAL) tests/deploy/test_tools.py

test-image: $(READY)
	$(EXTERNAL) tests/deploy/test_image.py

faults: $(READY)
	$(BIN)/python -m bench.faults

chaos: $(READY)
	$(BIN)/python -m bench.chaos

scale: $(READY)
	$(BIN)/python -m bench.scale

simulate: $(READY)
	$(BIN)/python -m tests.simulator --seeds 10000

bench: $(READY)
	$(BIN)/python -m bench.cpu --chart docs/performance.svg

growth: $(READY)
	$(BIN)/python -m bench.growth

soak: $(READY)
	$(BIN)/python -m bench.growth --soak 1000000

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Needs uv. Run it after changing the dependencies in pyproject.toml.
PIN := uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-header --no-annotate --extra postgres
pins:
	$(PIN) -o requirements.txt
	$(PIN) --extra dev --constraint requirements.txt -o requirements-dev.txt
