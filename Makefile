PYTHON ?= python3
BIN := .venv/bin
RUNS := .venv/.installed
TESTS := .venv/.installed-for-tests
KERNELS := $(wildcard stages/lib/targets/cpu/c/*.[ch])
# Python compiles a module when it is first imported, and most of what is installed never is.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint stress reference models bench

run: $(RUNS)
	@$(BIN)/python -m pipeline $(ARGS)

# SLOW=1 adds the slow tests. Waiting threads of OpenBLAS and OpenMP would starve the other process.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(if $(SLOW),,-m 'not slow and not exhaustive') $(ARGS)

lint: $(TESTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run -Werror $(KERNELS)
	$(BIN)/mypy
	$(BIN)/lint-imports

# Kills builds and fills their disk, and checks that the next run recovers. Then it soaks the server,
# and runs the cells that `make test` leaves out of its matrices.
stress: $(TESTS)
	$(BIN)/python -m tests.pipeline.stress $(ARGS)
	$(BIN)/python -m tests.pipeline.server.soak
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m exhaustive

# Rewrites the pages of docs/reference/ that come from the descriptions in the code.
reference: $(TESTS)
	$(BIN)/python -m tests.support.reference

# Builds a miniature of every model type, and rewrites docs/reference/models.md.
models: $(RUNS)
	$(BIN)/python -m tests.support.model_table $(ARGS)

bench:
	$(MAKE) -C benchmarks

$(BIN)/python:
	@$(PYTHON) -m venv .venv

# Messages go to stderr, so that `make run ARGS=--json` prints only JSON.
$(RUNS): pyproject.toml constraints.txt $(KERNELS) | $(BIN)/python
	@echo "Installing the pinned dependencies into .venv" >&2
	@$(INSTALL) '.[serve]' >&2
	@touch $@

$(TESTS): pyproject.toml constraints.txt $(KERNELS) | $(BIN)/python
	@echo "Installing the pinned dependencies and the test tools into .venv" >&2
	@$(INSTALL) '.[dev,eval,gpu,hexagon,parquet,ray,s3,serve,video]' >&2
	@touch $@ $(RUNS)
