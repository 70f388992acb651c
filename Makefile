PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint bench

demo: .venv/.package
	$(BIN)/python recipes/pretrain_rwkv.py --output_dir runs/demo --overwrite_output_dir

test: lint
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: .venv/.extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# For example: make bench ARGS="rwkv llama --bf16"
bench: .venv/.extras
	$(BIN)/python -m benchmarks $(ARGS)

# torch goes first and alone, so that no other package's requirement chooses its build.
.venv/.package: setup.cfg constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/.extras: .venv/.package
	$(PIP) --editable ".[cells,deepspeed,triton,dev]"
	touch $@
