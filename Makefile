PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
OLDEST := build/oldest
TESTS ?= tests

.PHONY: demo test test-sweeps test-installs test-oldest lint bench gpu-check

demo: .venv/.package
	$(BIN)/python recipes/pretrain_rwkv.py --output_dir runs/demo --overwrite_output_dir

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

test-sweeps: .venv/.extras
	ALL_CASES=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 $(TESTS)

test-installs: .venv/.extras
	$(BIN)/pytest tests/installs -m ""

test-oldest: $(OLDEST)/.extras
	$(OLDEST)/bin/pytest $(TESTS)

# For example: make test-models ARGS="bart jamba"
.PHONY: test-models
test-models: .venv/.extras
	$(BIN)/python -m tests.every_model $(ARGS)

lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# For example: make bench ARGS="rwkv llama --bf16"
bench: .venv/.extras
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing, so that it works offline. It uses .venv only if that is there.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# torch goes first and alone, so that no other package's requirement chooses its build.
.venv/.package: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/.extras: .venv/.package
	$(PIP) --editable ".[cells,umap,datatrove,deepspeed,triton,fla,liger,dev]"
	touch $@

# Every lower bound in setup.cfg, as an exact version.
$(OLDEST)/.extras: setup.cfg
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	sed -n 's/^ *\([a-z_-]*\)>=\([0-9.]*\).*/\1==\2/p' setup.cfg > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/python -m pip install --quiet --no-compile --constraint $(OLDEST)/constraints.txt \
		--editable ".[cells,umap,datatrove,deepspeed,triton,fla,liger,dev]"
	touch $@
