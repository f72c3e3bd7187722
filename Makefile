PYTHON ?= python3
ARGS ?= preset=demo
SD15 ?= ../shared/model-configs/sd15
BIN := .venv/bin
PIP := $(BIN)/python -m pip install -c constraints.txt

.PHONY: run test bench gpu-check test-full-size install

run: install
	$(BIN)/python -m anchorcomp all --wait $(ARGS)

test: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

# These three use a GPU where there is one, and no network once installed.
test-full-size: .venv/dev
	$(BIN)/pytest -m "full_size or gpu"

bench: install
	$(BIN)/python -m benchmarks.speed --configs "$(SD15)" $(BENCH)

gpu-check: .venv/dev
	$(BIN)/python -m benchmarks.gpu_check --configs "$(SD15)" $(BENCH)

install: .venv/installed

# pip leaves alone whatever is already at its pinned version.
.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --only-binary :all: -e .
	touch $@

.venv/dev: .venv/installed
	$(PIP) -e ".[dev,deepspeed,studio]"
	$(PIP) --no-deps pyiqa
	touch $@
