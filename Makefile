PYTHON ?= python3
BIN := .venv/bin
# Tests run side by side, so each takes one thread.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

.PHONY: quickstart test test-slow test-gpu test-install lint

quickstart: .venv/installed
	$(BIN)/python tools/train.py configs/quickstart.py

test: .venv/installed-dev
	$(PYTEST)

test-slow: .venv/installed-dev
	$(PYTEST) -m slow

test-gpu: .venv/installed-dev
	$(BIN)/python -m pytest -m "gpu and not slow"

test-install: .venv/installed-dev
	$(BIN)/python tools/check_install.py wheel --short --reuse-packages

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy swin_det

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/installed-dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/installed
