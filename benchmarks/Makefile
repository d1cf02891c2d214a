# Every benchmark, in an environment that also holds the peers. It takes about two hours and 45 GB of disk.
PYTHON ?= python3
BIN := .venv-bench/bin
READY := ../.venv-bench/.installed
SUITES ?= builds generation accuracy large_cache full_size

.PHONY: all

all: $(READY)
	cd .. && for suite in $(SUITES); do $(BIN)/python -m benchmarks.$$suite || exit; done
	cd .. && $(BIN)/python -m benchmarks.page

$(READY): requirements.txt ../pyproject.toml ../constraints.txt
	cd .. && $(PYTHON) -m venv .venv-bench
	cd .. && $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable . -r benchmarks/requirements.txt
	touch $@
