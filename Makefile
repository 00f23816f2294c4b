PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-oldest lint

demo: $(VENV)/.sample
	$(BIN)/palate run sample

test: $(VENV)/.dev
	$(PYTEST)

# The tests again, on the lowest version of each dependency that pyproject.toml allows.
test-oldest:
	$(MAKE) VENV=.venv-oldest .venv-oldest/.oldest test

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.sample $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(VENV)/pyvenv.cfg
	@echo "Installing Palate into $(VENV). This takes a minute or two, once."
	$(INSTALL) --editable ".[$*]"
	$(BIN)/python -m compileall -q src
	@touch $@

$(VENV)/.oldest: pyproject.toml | $(VENV)/pyvenv.cfg
	$(INSTALL) uv
	$(BIN)/uv pip install --quiet --python $(VENV) --compile-bytecode --resolution lowest-direct --editable ".[dev]"
	@touch $@ $(VENV)/.dev
