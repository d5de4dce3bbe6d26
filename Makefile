PYTHON ?= python3
VENV ?= .venv
DIST ?= dist
# The nodes that `make deb` and `make rpm` build for, such as ARCH=arm64 FOR_PYTHON=3.12.
ARCH :=
FOR_PYTHON :=
PACKAGE_VENV ?= .venv-package
# Which pins `make lock` may raise: --upgrade for all, or '-P NAME'.
UPGRADE :=
# Which tests `make test` runs, as an expression of pytest markers. Empty is all.
SELECT := not slow
BIN := $(VENV)/bin
# Many images set this. The tests start hundreds of interpreters, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-gpu lint lab lab-full soak fuzz deb rpm lock bench docs dashboards examples screenshot clean

run: $(VENV)/.run  ## Start the agent in the foreground
	$(BIN)/healthctl serve

test: $(VENV)/.test  ## What needs no root, service or GPU; SELECT= adds the slow tests
	$(BIN)/pytest -q -n 4 --dist worksteal -m '$(SELECT)'

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	git grep -lE '^#!.*[/ ](ba)?sh$$' -- ':!*.py' ':!*.md' | xargs shellcheck

lab: $(VENV)/.test  ## Real Slurm, NFS, systemd and Prometheus, as root in private namespaces
	tests/lab/run $(BIN)/python -m 'not full'

lab-full: $(VENV)/.test  ## The lab, and all that CI leaves out: long tests, each Slurm, the newest Python
	HEALTHCTL_LAB_FULL=1 HEALTHCTL_LAB_SLURM='24.11 22.05 26.05' tests/lab/run $(BIN)/python
	tests/on-python newest SELECT=

soak: $(VENV)/.test  ## The lab's fault tests at full size: 200 kills and 100,000 runs
	HEALTHCTL_KILLS=200 HEALTHCTL_RUNS=100000 HEALTHCTL_LAB_PREPARE= \
		tests/lab/run $(BIN)/python tests/lab/test_faults_*.py -n0 -s

fuzz: $(VENV)/.test $(VENV)/.fuzz  ## Coverage-guided fuzzing of the parsers; needs Python 3.11
	$(BIN)/python -m tests.fuzz

test-gpu: $(VENV)/.test  ## The GPU checks on this machine's own GPUs, which must be idle; as root
	$(BIN)/pytest -rA -o timeout=900 tests/hardware

bench: $(VENV)/.test  ## The figures of docs/performance.md, beside the peers; as root, on an idle machine
	benchmarks/run $(BIN)/python

docs: $(VENV)/.run  ## Write the pages that come from the checks' tables and the commands' help
	$(BIN)/healthctl explain --markdown >docs/reasons.md
	$(BIN)/python -m agent.cli.manual markdown >docs/commands.md

dashboards: $(VENV)/.dashboards  ## Write config/grafana/dashboards/; needs Python 3.11
	$(BIN)/python -m dashboards

examples: $(VENV)/.test  ## Take the example snapshots again
	$(BIN)/python -m examples.snapshots.make

screenshot: $(VENV)/.test  ## Write docs/status-page.png; needs chromium
	$(BIN)/python -m examples.snapshots.screenshot

deb rpm: $(PACKAGE_VENV)/.locked  ## A package in dist/, with every dependency inside
	$(PACKAGE_VENV)/bin/python packaging/assemble.py $@ '$(DIST)' --arch '$(ARCH)' --python '$(FOR_PYTHON)'

lock: COMPILE = $(BIN)/uv pip compile -q --universal --python-version 3.10 --generate-hashes --no-header $(UPGRADE)
lock: $(VENV)/.locking  ## Pin what goes into a package, and what builds it
	$(COMPILE) pyproject.toml -o packaging/lock/runtime.txt
	$(COMPILE) packaging/lock/tools.in -o packaging/lock/tools.txt

clean:
	rm -rf .venv* .lab build dist .*_cache .hypothesis

# A venv of too old a Python, or one without pip, would count as made and fail every later try.
$(BIN)/python $(PACKAGE_VENV)/bin/python:
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 10) and sys.exit("This needs Python 3.10 or later. Name one, as in PYTHON=python3.11.")'
	$(PYTHON) -m venv $(@:/bin/python=) || { rm -f $@; exit 1; }

$(PACKAGE_VENV)/.locked: $(wildcard packaging/lock/*.txt) | $(PACKAGE_VENV)/bin/python
	$(PACKAGE_VENV)/bin/pip install -q --no-compile --no-deps --only-binary :all: --require-hashes $(^:%=-r %)
	@touch $@

$(VENV)/.run: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.dashboards $(VENV)/.fuzz $(VENV)/.locking: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@
