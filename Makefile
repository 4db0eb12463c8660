PYTHON ?= python3
UV_VERSION := 0.13.15
# Your uv if it is new enough to read the lock file, or else a private one.
UV := $(shell uv --version 2>/dev/null | { echo uv $(UV_VERSION); cat; } | sort -CV && command -v uv || echo .uv/bin/uv)
SYNC := $(UV) sync --frozen --python '>=3.11,<3.13' --compile-bytecode
# Tests are chosen by what they need; pyproject.toml explains each marker.
FAST := not (engine or soak or root or gpu or slime)
STANDARD := essential or not (own_engine or soak or root or gpu or slime)
# Only tests without an engine run in parallel, since the others check for leftover processes.
PARALLEL := --numprocesses=logical --maxprocesses=4 --dist=loadfile
BIN := .venv/bin
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo --group cuda)

.PHONY: demo test-fast test test-contract test-extended test-compat test-slime test-install
.PHONY: test-gpu lint install

demo: install  ## The quickstart. ARGS="--set steps=10" is passed on.
	$(BIN)/specroll train $(ARGS)

test-fast: install  ## All that needs no engine. ARGS goes to pytest, here and below.
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "$(FAST)" $(PARALLEL) $(ARGS)

test: install  ## Also the tests on shared engines, and the essential ones.
	$(BIN)/pytest -m "$(STANDARD)" $(ARGS)

test-contract: install-oldest  ## The essential part of the contract, on slime's SGLang.
	.venv-oldest/bin/pytest -m "contract and (essential or not engine)" $(ARGS)

test-extended: install  ## All that `make test` leaves out, and the whole contract on each SGLang.
	$(BIN)/pytest -m "not ($(STANDARD) or slime)" $(ARGS)
	$(MAKE) test-compat

test-compat: contract-oldest contract-newest

contract-%: install-%
	.venv-$*/bin/pytest -m "contract and not gpu" $(ARGS)

test-slime: install-oldest  ## slime's own code. SLIME and MEGATRON are paths of checkouts.
	@test -d "$(SLIME)/slime" -a -d "$(MEGATRON)/megatron/training" || { \
		echo "Give checkouts of slime and Megatron-LM: SLIME=PATH MEGATRON=PATH." >&2; exit 2; }
	PYTHONPATH="$(abspath $(SLIME))" MEGATRON="$(abspath $(MEGATRON))" \
		.venv-oldest/bin/pytest -m slime --allowed-skips=/dev/null $(ARGS)

test-gpu:  ## What needs a GPU and no engine, in $(PYTHON)'s own environment. It prints its figures.
	PYTHONPATH=.gpu-deps $(PYTHON) -c "import pydantic" 2>/dev/null \
		|| $(PYTHON) -m pip install --quiet --target .gpu-deps pydantic
	PYTHONPATH=.gpu-deps $(PYTHON) -m pytest --noconftest --capture=no -q tests/gpu $(ARGS)

test-install: install  ## pip, into new environments.
	$(UV) build --quiet --wheel --clear
	tests/install.sh

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(UV)
	$(SYNC) $(CUDA)

install-%: $(UV)  ## An environment with the oldest or the newest SGLang.
	UV_PROJECT_ENVIRONMENT=.venv-$* $(SYNC) --no-group engine --group sglang-$*

.uv/bin/uv:
	$(PYTHON) -m pip install --quiet --upgrade --target .uv uv==$(UV_VERSION) \
		|| ($(PYTHON) -m venv .uv && .uv/bin/pip install --quiet uv==$(UV_VERSION))
