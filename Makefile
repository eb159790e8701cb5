PYTHON ?= python3
BIN := .venv/bin
WITH_STACK := ops/stack up && eval "$$(ops/stack env)" &&
# The tests start hundreds of processes, which should not each compile the package.
unexport PYTHONDONTWRITEBYTECODE
# More workers than cores, since most tests wait for a server.
TESTS ?= -n 5 --dist loadfile --no-loadscope-reorder --ignore tests/interop -m "not long"

.PHONY: demo console test quick test-long interop lowest lint simulate privacy fuzz chaos bench bench-features

demo: .venv/installed
	$(BIN)/python examples/quickstart/demo.py

console: .venv/installed-console
	$(BIN)/python examples/console/demo.py $(PORT)

test: .venv/installed-dev
	$(WITH_STACK) $(BIN)/pytest -q $(TESTS)

quick: .venv/installed-dev
	$(BIN)/pytest -q -n 3 --dist worksteal --ignore tests/interop -m "not slow and not long"

test-long: .venv/installed-dev
	$(WITH_STACK) $(BIN)/pytest -q -n 2 --ignore tests/interop -m long

interop: .venv/installed-dev
	$(WITH_STACK) $(BIN)/pytest -q tests/interop

# The same tests, with each dependency at the lowest version that pyproject.toml allows.
LOWEST := .venv/lowest
lowest: | $(BIN)/python
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) ops/lowest.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --constraint $(LOWEST)/constraints.txt --editable '.[dev]'
	$(WITH_STACK) $(LOWEST)/bin/pytest -q $(TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

simulate: .venv/installed-dev
	$(BIN)/python -m ops.simulation --seeds 20000

privacy: .venv/installed-dev
	$(WITH_STACK) MARKER_SEEDS=25 $(BIN)/pytest -q -n 2 tests/faults/test_markers.py

fuzz: .venv/installed-dev
	$(BIN)/pip install --quiet atheris
	for target in json table xml wire; do $(BIN)/python -m ops.fuzz $$target || exit; done

chaos: .venv/installed-dev
	$(BIN)/python -m ops.chaos

bench: .venv/installed-dev
	$(BIN)/python -m ops.bench

bench-features: .venv/installed-dev
	$(BIN)/python -m ops.bench --features

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-console: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[console]'
	touch $@ .venv/installed

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed .venv/installed-console
