PYTHON ?= python3
UV_VERSION := 0.13.15
# Your uv if it is new enough to read the lock file, or else a private one.
UV := $(shell uv --version 2>/dev/null | { echo uv $(UV_VERSION); cat; } | sort -CV && command -v uv || echo .uv/bin/uv)
COMPILE ?= --compile-bytecode
SYNC := $(UV) sync --frozen --python '>=3.11,<3.13' $(COMPILE)
# Tests are chosen by what they need; pyproject.toml explains each marker.
FAST := not (engine or soak or root or gpu or slime or miles)
STANDARD := essential or not (own_engine or soak or root or gpu or slime or miles)
PARALLEL := --numprocesses=logical --maxprocesses=4 --dist=loadfile
# Under ARGS, one part of a tier may select no test, for which pytest exits with 5.
MAY_BE_EMPTY := || test $$? = 5
# Tiers may run at once, in one checkout, but not beside the tests that must be alone.
SHARED := OMP_NUM_THREADS=1 flock --close --shared Makefile
ALONE := flock --close --exclusive Makefile
BIN := .venv/bin
# The older ones cannot be imported beside the newer ones' transformers.
OLDER_WHEELS := 0.5.15.post1 0.5.16 0.5.17 0.5.18 0.5.19 0.5.20 0.5.21
NEWER_WHEELS := 0.5.22 0.5.23 1.0.1
LATER := tests/slime/test_later_rehearsals.py
NO_SKIPS := --allowed-skips=/dev/null
CUDA := $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo --group cuda)

.PHONY: demo test-fast test test-contract test-extended test-compat test-wheels test-slime
.PHONY: test-miles test-trainers test-install test-gpu lint install

demo: install  ## The quickstart. ARGS="--set steps=10" is passed on.
	$(BIN)/specroll train $(ARGS)

test-fast: install  ## All that needs no engine. ARGS goes to pytest, here and below.
	$(SHARED) $(BIN)/pytest -m "$(FAST)" $(PARALLEL) $(ARGS)

test: install  ## Also the tests on shared engines, and the essential ones.
	$(SHARED) $(BIN)/pytest -m "($(STANDARD)) and not alone" $(PARALLEL) $(ARGS) $(MAY_BE_EMPTY)
	$(ALONE) $(BIN)/pytest -m "($(STANDARD)) and alone" $(ARGS) $(MAY_BE_EMPTY)

test-contract: install-slime  ## The essential part of the contract, on slime 0.4.0's SGLang.
	$(SHARED) .venv-slime/bin/pytest -m "contract and (essential or not engine)" $(ARGS)

test-extended: install  ## All that `make test` leaves out, and the whole contract on each SGLang.
	$(BIN)/pytest -m "not ($(STANDARD) or slime or miles)" $(ARGS)
	$(MAKE) test-trainers test-compat

# Their pins conflict with ours, so they go beside the environment, with only what they import.
TRAINERS := speculators specforge hs-connectors datasets multiprocess pandas pydantic-settings yunchang
test-trainers: install  ## The drafts that the newest speculators and SpecForge save by default.
	$(UV) pip install --quiet --python .venv --upgrade --no-deps --target .trainers $(TRAINERS)
	PYTHONPATH=.trainers $(BIN)/pytest tests/drafts/released_trainers.py $(NO_SKIPS)

test-compat: test-wheels contract-oldest contract-slime contract-newest

test-wheels: install-slime install-newest  ## That each hook fits each released SGLang.
	.venv-slime/bin/python -m tests.support.hook_check $(OLDER_WHEELS)
	.venv-newest/bin/python -m tests.support.hook_check $(NEWER_WHEELS)

contract-%: install-%
	.venv-$*/bin/pytest -m "contract and not gpu" $(ARGS)

test-slime: install-oldest install-slime .megatron-core  ## slime's own code, from checkouts.
	@test -d "$(SLIME)/slime" -a -d "$(MEGATRON)/megatron/training" || { \
		echo "Give checkouts of slime and Megatron-LM: SLIME=PATH MEGATRON=PATH." >&2; exit 2; }
	PYTHONPATH="$(abspath $(SLIME))" MEGATRON="$(abspath $(MEGATRON))" \
		.venv-oldest/bin/pytest -m slime --ignore $(LATER) $(NO_SKIPS) $(ARGS)
	SLIME="$(abspath $(SLIME))" MEGATRON_CORE="$(abspath .megatron-core)" \
		.venv-slime/bin/pytest -m slime $(LATER) $(NO_SKIPS) $(ARGS)

test-miles: install-slime  ## miles' own code, from checkouts.
	@test -d "$(MILES)/miles" -a -d "$(MEGATRON)/megatron/training" || { \
		echo "Give checkouts of miles and its Megatron-LM: MILES=PATH MEGATRON=PATH." >&2; exit 2; }
	PYTHONPATH="$(abspath $(MILES))" MILES="$(abspath $(MILES))" MEGATRON="$(abspath $(MEGATRON))" \
		.venv-slime/bin/pytest -m miles tests/slime/test_real_miles.py $(LATER) $(NO_SKIPS) $(ARGS)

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

install-%: $(UV)  ## An environment with the oldest SGLang, slime's or the newest.
	UV_PROJECT_ENVIRONMENT=.venv-$* $(SYNC) --no-group engine --group sglang-$*

# Its wheel is for Python 3.12, so it cannot be locked. The parts that slime uses run on 3.11.
.megatron-core: | install-slime
	$(UV) pip install --python .venv-slime --python-version 3.12 --no-deps --target $@ \
		megatron-core==0.20.1

.uv/bin/uv:
	$(PYTHON) -m pip install --quiet --upgrade --target .uv uv==$(UV_VERSION) \
		|| ($(PYTHON) -m venv .uv && .uv/bin/pip install --quiet uv==$(UV_VERSION))
