PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
# pip compiles on one core. A few packages ship files that do not compile, which it passes over too.
COMPILE := $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib >/dev/null 2>&1 || true

.PHONY: quickstart test types pytest benchmark

quickstart: $(VENV)/.installed
	$(BIN)/retro quickstart $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo
	$(MAKE) --jobs=2 --no-print-directory types pytest

types:
	$(BIN)/mypy

pytest:
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

benchmark: $(VENV)/.installed-dev
	bash benchmarks/peers/setup.sh $(VENV)-peers
	$(BIN)/python benchmarks/train.py --peers $(VENV)-peers $(ARGS)
	$(BIN)/python benchmarks/decode.py --peers $(VENV)-peers $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	$(COMPILE)
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) --editable ".[dev]"
	$(COMPILE)
	touch $@
