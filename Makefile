PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
# pip compiles on one core. A few packages ship files that do not compile, which it passes over too.
COMPILE := $(BIN)/python -m compileall -qq -j 0 $(VENV)/lib >/dev/null 2>&1 || true

# With an empty VENV, the GPU targets install nothing: they run this checkout in PYTHON as it is.
ifeq ($(VENV),)
GPU_PYTHON := PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
else
GPU_PYTHON := $(BIN)/python
endif
GPU_TESTS := skipif(reason="needs a CUDA device") or skipif(reason="needs two CUDA devices")

# The tests load a small part of what is installed, so Python compiles it on import and keeps it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test test-oldest types pytest benchmark gpu test-gpu benchmark-gpu

quickstart: $(VENV)/.installed
	$(BIN)/retro quickstart $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-logo
	$(MAKE) --jobs=2 --no-print-directory types pytest

# Runs the tests with each dependency at its lower bound, but for PyTorch and Triton.
# mistral-common is tested only here, as it needs an older NumPy than the pinned one.
test-oldest:
	$(PYTHON) -m venv $(VENV)-oldest
	grep -oE '"[a-z][a-z0-9.-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml | grep -vE '"(torch|triton)>' \
		| sed -E 's/"|\[.*\]//g; s/>=/==/' >$(VENV)-oldest/constraints.txt
	grep -E '^(torch|triton)==' constraints.txt >>$(VENV)-oldest/constraints.txt
	$(VENV)-oldest/bin/python -m pip install --quiet -c $(VENV)-oldest/constraints.txt \
		--editable ".[dev]" "mistral-common>=1.11.5"
	$(MAKE) --no-print-directory pytest VENV=$(VENV)-oldest

types:
	$(BIN)/mypy

pytest:
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

benchmark: $(VENV)/.installed-dev
	bash benchmarks/peers/setup.sh $(VENV)-peers
	$(BIN)/python benchmarks/speed.py --peers $(VENV)-peers $(ARGS)

# The first check spares a machine without a GPU the installation. The second finds a PyTorch that
# cannot use the GPU, under which every test would be skipped.
gpu:
	$(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),,$(error $(MAKECMDGOALS) needs an NVIDIA GPU, and nvidia-smi finds none))
	$(if $(VENV),$(MAKE) --no-print-directory $(VENV)/.installed-dev)
	@$(GPU_PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"PyTorch {torch.__version__} cannot use the GPU; install a CUDA build that suits the driver")'

test-gpu: gpu
	$(GPU_PYTHON) -m pytest --numprocesses auto --maxprocesses 8 -m '$(GPU_TESTS)' $(ARGS)

benchmark-gpu: gpu
	$(if $(VENV),$(INSTALL) --no-deps retro-pytorch==0.3.9)
	$(GPU_PYTHON) benchmarks/gpu.py $(ARGS)
	$(GPU_PYTHON) benchmarks/gpu_decode.py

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
