PYTHON ?= python3
BIN := .venv/bin

# The tests start hundreds of processes, which would each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench demo test lint

demo: .venv/.base
	$(BIN)/perdure demo

test: .venv/.dev
	$(BIN)/pytest -n auto -rs

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench:
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --no-compile --editable '.[bench]'
	.venv-bench/bin/python -m tests.bench

.venv/.base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@
