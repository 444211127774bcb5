PYTHON ?= python3
BIN := .venv/bin
# Compiling every file of PyTorch to bytecode would triple the time that installing takes, so the files that
# are used get compiled by their first import.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
PYTEST := -m pytest --quiet --numprocesses 2 --dist worksteal

.PHONY: demo test lint notebooks

demo: .venv/examples.installed
ifdef TEXT
	$(BIN)/python examples/finetune_gpt2.py --text "$(TEXT)"
else
	$(BIN)/python examples/finetune_chat.py --out "$$(mktemp -d finetuned-XXXX)" $(if $(DATA),--data "$(DATA)")
endif

test: lint
	OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST)
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.mock_gpu --or-skip $(PYTEST) tests/cuda

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: .venv/dev.installed
	$(BIN)/python benchmarks/notebooks/run.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml | $(BIN)/python
	@echo "Installing funcpar[$*] into .venv"
	$(INSTALL) --editable ".[$*]"
	@touch $@
