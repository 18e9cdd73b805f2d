PYTHON ?= python3
# A release of torch_npu, which gets an environment of its own, as in: make conformance RELEASE=2.10.0.post7
RELEASE :=
VENV ?= .venv$(RELEASE:%=-%)
# One for each core, but a job takes about 2 GB, and beyond 8 the longest cases set the time.
JOBS ?= $(shell $(PYTHON) -c "import os; print(min(len(os.sched_getaffinity(0)), 8))")
BIN := $(VENV)/bin
READY := $(VENV)/.ready
VLLM_VENV ?= .venv-vllm
VLLM_READY := $(VLLM_VENV)/.ready

.PHONY: conformance test test-long faults lint docs setup benchmark vllm vllm-setup

# The tests start Python many times, and each would compile the project and pytest's plugins again.
unexport PYTHONDONTWRITEBYTECODE

# More pytest arguments go in ARGS, as in: make conformance JOBS=1 ARGS="--npu-target reference"
conformance: $(READY)
	$(BIN)/pytest -m npu $(if $(filter-out 0 1,$(JOBS)),-n $(JOBS)) $(ARGS)

# tests/reports/test_shards.py runs the whole suite on the reference. On torch_npu that is `make conformance`.
test: lint
	$(BIN)/pytest tests --ignore tests/vllm -m "not long and not deferring_wheel" -n 2 --dist loadfile $(ARGS)
	$(BIN)/pytest -m "npu and smoke" --npu-strict

test-long: $(READY) $(VLLM_READY)
	$(BIN)/pytest tests --ignore tests/vllm -m "long and not deferring_wheel" -n 2 --dist loadfile $(ARGS)
	$(MAKE) --jobs 2 --output-sync faults vllm ARGS="-m long"

faults: $(READY)
	$(BIN)/npu-cts faults

# One model under the checker. For every mode: make vllm ARGS="-m long"
vllm: $(VLLM_READY)
	$(VLLM_VENV)/bin/pytest tests/vllm -m "not long" $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tools benchmarks conftest.py
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python tools/generate_docs.py

benchmark: $(READY)
	$(BIN)/python benchmarks/operators.py
	$(BIN)/python benchmarks/decoding.py
	$(BIN)/python benchmarks/ranks.py
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/checking.py
	$(BIN)/python benchmarks/attention.py
	$(BIN)/python benchmarks/sweeps.py
	$(BIN)/python benchmarks/hunting.py

setup: $(READY)

$(READY): pyproject.toml tools/setup_venv.py
	$(PYTHON) tools/setup_venv.py $(VENV) $(RELEASE:%=--release %) $(CONDA_PYTHON:%=--conda-python %)
	touch $@

vllm-setup: $(VLLM_READY)

$(VLLM_READY): tools/setup_vllm.py $(wildcard examples/vllm-ascend/*.toml examples/vllm-ascend/*/*.py)
	$(PYTHON) tools/setup_vllm.py $(VLLM_VENV)
	touch $@
