PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
# pip compiles on one core. A few packages ship files that do not compile, which it passes over too.
COMPILE := $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib >/dev/null 2>&1 || true

# The tests load a small part of what is installed, so Python compiles it on import and keeps it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-gpu types pytest benchmark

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
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The first check spares a machine without a GPU the installation. The second finds a PyTorch that
# cannot use the GPU, under which every test would be skipped.
test-gpu:
	$(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),,$(error test-gpu needs an NVIDIA GPU, and nvidia-smi finds none))
	$(MAKE) --no-print-directory $(VENV)/.installed-dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"PyTorch {torch.__version__} cannot use the GPU; install a CUDA build that suits the driver")'
	$(BIN)/pytest -m 'skipif(reason="needs a CUDA device")' $(ARGS)
	RETRO_KERNELS=triton $(BIN)/python benchmarks/fused.py --device cuda

benchmark: $(VENV)/.installed-dev
	bash benchmarks/peers/setup.sh $(VENV)-peers
	$(BIN)/python benchmarks/speed.py --peers $(VENV)-peers $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	$(COMPILE)
	touch $@

# pip uses one core, so two of them first fetch half of the pinned packages each. The last one
# checks the result, and installs whatever they could not.
$(VENV)/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	awk '/^[^#]/ { half[NR % 2] = half[NR % 2] " " $$1 } END { print half[0]; print half[1] }' \
		constraints.txt | xargs -L 1 -P 2 $(INSTALL) --no-deps || true
	$(INSTALL) --editable ".[dev]"
	touch $(VENV)/.installed $@
