PYTHON ?= python3
UV_VERSION := 0.13.15
# Your uv if it is new enough to read the lock file, or else a private one.
UV := $(shell uv --version 2>/dev/null | { echo uv $(UV_VERSION); cat; } | sort -CV && command -v uv || echo .uv/bin/uv)
SYNC := $(UV) sync --frozen --python '>=3.11,<3.13' --compile-bytecode
CONTRACT := contract and not gpu
BIN := .venv/bin
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo --group cuda)

.PHONY: demo test test-slow test-extended test-compat test-install lint install

demo: install  ## The quickstart. ARGS="--set steps=10" is passed on.
	$(BIN)/specroll train $(ARGS)

test: install  ## ARGS goes to pytest.
	$(BIN)/pytest -m "not slow and not extended" $(ARGS)

test-slow: install  ## The tests that `make test` has no time for.
	$(BIN)/pytest -m slow $(ARGS)

test-extended: install  ## The tests that `.ci/run` has no time for.
	$(BIN)/pytest -m extended $(ARGS)

test-compat: contract-oldest contract-pinned contract-newest  ## Three versions of SGLang.

test-install: install  ## pip, into new environments.
	$(UV) build --quiet --wheel --clear
	tests/install.sh

# Of the three, the oldest runs the extended tests, since slime uses that version.
contract-pinned contract-newest: CONTRACT += and not extended

contract-pinned: install
	$(BIN)/pytest -m "$(CONTRACT)" $(ARGS)

contract-%: $(UV)
	UV_PROJECT_ENVIRONMENT=.venv-$* $(SYNC) --no-group engine --group sglang-$*
	.venv-$*/bin/pytest -m "$(CONTRACT)" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(UV)
	$(SYNC) $(CUDA)

.uv/bin/uv:
	$(PYTHON) -m pip install --quiet --upgrade --target .uv uv==$(UV_VERSION) \
		|| ($(PYTHON) -m venv .uv && .uv/bin/pip install --quiet uv==$(UV_VERSION))
