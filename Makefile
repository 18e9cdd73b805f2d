PYTHON ?= python3
VENV ?= .venv
# One for each core, but a job takes about 2 GB, and beyond 8 the longest cases set the time.
JOBS ?= $(shell $(PYTHON) -c "import os; print(min(len(os.sched_getaffinity(0)), 8))")
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: conformance test test-long lint docs setup benchmark

# The tests start Python many times, and each would compile the project and pytest's plugins again.
unexport PYTHONDONTWRITEBYTECODE

# More pytest arguments go in ARGS, as in: make conformance JOBS=1 ARGS="--npu-target reference"
conformance: $(READY)
	$(BIN)/pytest -m npu $(if $(filter-out 0 1,$(JOBS)),-n $(JOBS)) $(ARGS)

# tests/reports/test_shards.py runs the whole suite on the reference. On torch_npu that is `make conformance`.
test: lint
	$(BIN)/pytest tests -m "not long and not deferring_wheel" -n 2 --dist loadfile $(ARGS)
	$(BIN)/pytest -m "npu and smoke" --npu-strict

test-long: $(READY)
	$(BIN)/pytest tests -m "long and not deferring_wheel" -n 2 --dist loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tools benchmarks conftest.py
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python tools/generate_docs.py

benchmark: $(READY)
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/emulation.py
	$(BIN)/python benchmarks/decoding.py
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python benchmarks/models.py

setup: $(READY)

$(READY): pyproject.toml tools/setup_venv.py
	$(PYTHON) tools/setup_venv.py $(VENV)
	touch $@
