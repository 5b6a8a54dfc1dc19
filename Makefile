# Each target sets up what it needs in .venv, and does so again when pyproject.toml changes.

PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France, and what is it known for?
export PROMPT

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: run test lint check-newest check-oldest check-windows check-arm

run: .venv/installed
	@echo "> $$PROMPT" >&2
	@$(BIN)/ggjit run "$(MODEL)" -p "$$PROMPT" --temp 0 -n 200

test: .venv/installed-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

# The built wheel on another Python or platform: .ci/elsewhere says what each needs and runs.
check-newest check-oldest check-windows check-arm: check-%: .venv/installed-dev
	.ci/elsewhere $* $(ARGS)

# pip comes last in a new environment, so one that was left half made is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("ggjit needs Python 3.11 or later; try: make PYTHON=python3.12" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	@$(BIN)/python -m compileall -q src
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@$(BIN)/python -m compileall -q src
	@touch $@ .venv/installed
