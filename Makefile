# Every target sets up what it needs in $(VENV), with the Python of .python-version unless PYTHON names another.

VENV ?= .venv
BIN := $(VENV)/bin

# The extra that suits the NVIDIA driver; empty without one. CUDA 13 needs driver 580 and dropped Volta.
ifeq ($(origin CUDA),undefined)
CUDA := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 > 0 { print (($$1 + 0 >= 580 && $$2 + 0 >= 7.5) ? "cu13" : "cu12") }')
endif

PREPARE_VENV := VENV='$(VENV)' PYTHON='$(PYTHON)' CUDA='$(CUDA)' bash scripts/prepare-venv

.PHONY: help demo test lint bench setup

help:
	@echo "make demo    run a service, a producer and a consumer, and check the results"
	@echo "make test    run the tests"
	@echo "make lint    run ruff, mypy and import-linter"
	@echo "make bench   measure latency and throughput"
	@echo "make setup   only install what test, lint and bench need"
	@echo "Variables: ARGS (passed on), PYTHON, VENV, CUDA (cu12, cu13 or empty)"

demo:
	@$(PREPARE_VENV) run
	$(BIN)/python -m persist demo $(ARGS)

test: setup
	$(BIN)/python -m pytest $(ARGS)

lint: setup
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python -m bench $(ARGS)

setup:
	@$(PREPARE_VENV) dev
