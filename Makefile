PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: conformance test lint setup benchmark

# More pytest arguments go in ARGS, as in: make conformance ARGS="--npu-target reference"
conformance: $(READY)
	$(BIN)/pytest -m npu $(ARGS)

# tests/reports/test_shards.py runs the suites on the reference.
test: lint
	$(BIN)/pytest tests -m "not deferring_wheel" -n 2 --dist loadfile
	$(BIN)/pytest -m npu -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tools benchmarks
	$(BIN)/lint-imports

benchmark: $(READY)
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/emulation.py
	$(BIN)/python benchmarks/models.py

setup: $(READY)

$(READY): pyproject.toml tools/setup_venv.py
	$(PYTHON) tools/setup_venv.py $(VENV)
	touch $@
