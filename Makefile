PYTHON ?= python3
BIN := .venv/bin
EXTRAS := anthropic,langchain,langgraph,mcp,openai,openai-agents,otel,postgres,pydantic-ai,server,vectors

# The tests start hundreds of processes, which would each compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: api bench demo lint oldest test

demo: .venv/.base
	$(BIN)/perdure demo

test: .venv/.dev
	$(BIN)/pytest -n auto --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: .venv/.dev
	$(BIN)/python -m tests.api_reference

# The tools that only the tests use are installed afterwards, and may not move anything that is there.
oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install --quiet uv
	.venv-oldest/bin/uv pip install --quiet --python .venv-oldest --resolution lowest-direct --editable '.[$(EXTRAS)]'
	.venv-oldest/bin/uv pip freeze --quiet --python .venv-oldest --exclude-editable > .venv-oldest/kept.txt
	.venv-oldest/bin/uv pip install --quiet --python .venv-oldest --overrides .venv-oldest/kept.txt --editable '.[dev]'
	.venv-oldest/bin/pytest -n auto --dist worksteal

bench:
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --no-compile --editable '.[bench]'
	.venv-bench/bin/python -m tests.bench --chart docs/speed.svg

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

# uv installs these many packages in a fraction of pip's time.
.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --editable '.[dev]'
	touch .venv/.base $@
