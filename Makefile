PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
STAMPS := $(VENV)/stamps
INSTALL := $(BIN)/python -m pip install --quiet
# Other releases of Transformers, used through PYTHONPATH: TensorRT-LLM 1.2.1's, and 1.2.0rc1's.
HOST_OVERLAY := $(VENV)/overlays/transformers-4.57.3
# 5.3.0 is one that stops AutoDeploy without our adapters. `test-full` tries them on two more.
OVERLAYS := $(HOST_OVERLAY) $(addprefix $(VENV)/overlays/transformers-,4.56.0 5.3.0)
MORE_OVERLAYS := $(addprefix $(VENV)/overlays/transformers-,5.2.0 5.5.4)
# Without micromamba, its tests use the llama-server on the PATH, or skip.
LLAMA_CPP := $(if $(shell command -v micromamba),$(STAMPS)/llama.cpp)
# Tests start many child processes, which would each compile torch and Transformers again.
PYTEST := env -u PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX="$(CURDIR)/$(VENV)/pycache" \
	$(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: setup demo test test-full test-gpu lint
.NOTPARALLEL:

setup: $(STAMPS)/tests $(OVERLAYS) $(VENV)/overlays/quantizers $(LLAMA_CPP)

demo: $(STAMPS)/package
	$(BIN)/python examples/demo.py

# Tests marked `host` choose their own Transformers in child processes, so they run once.
test: setup
	$(BIN)/python -m tests.fixtures
	$(PYTEST) -m "not slow and not gpu"
	PYTHONPATH="$(CURDIR)/$(HOST_OVERLAY)" $(PYTEST) -m "not slow and not gpu and not host"

test-full: setup $(MORE_OVERLAYS) $(VENV)/overlays/cuda
	$(BIN)/python -m tests.fixtures
	$(PYTEST) -m "not gpu"
	PYTHONPATH="$(CURDIR)/$(HOST_OVERLAY)" $(PYTEST) -m "not gpu and not host"

# One process, because the tests share the GPU.
test-gpu: setup
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no GPU')"
	$(BIN)/python -m tests.fixtures
	$(PYTEST) -n 0 -m gpu tests/gpu

lint: $(STAMPS)/tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch comes first and alone, so that no other package chooses its release.
$(STAMPS)/torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) torch==2.13.0
	mkdir -p $(STAMPS) && touch $@

$(STAMPS)/package: $(STAMPS)/torch pyproject.toml trtllm_qwen35.pth tests/requirements.txt
	$(INSTALL) --constraint tests/requirements.txt --editable ".[embedded]"
	touch $@

$(STAMPS)/tests: $(STAMPS)/package tests/host/requirements.txt
	$(INSTALL) --requirement tests/requirements.txt --requirement tests/host/requirements.txt
	touch $@

$(STAMPS)/llama.cpp: | $(STAMPS)/torch
	rm -rf $(VENV)/llama.cpp
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(VENV)/llama.cpp" --channel conda-forge 'llama.cpp=9222=cpu*'
	touch $@

# Renamed when whole, so that an interrupted download is not taken for an overlay.
$(VENV)/overlays/transformers-%: | $(STAMPS)/torch
	rm -rf $@.partial
	$(INSTALL) --no-deps --target $@.partial transformers==$* tokenizers==0.22.1 \
		huggingface_hub==$(if $(filter 4.%,$*),0.36.0,1.5.0)
	mv $@.partial $@

$(VENV)/overlays/quantizers: tests/formats/requirements.txt | $(STAMPS)/torch
	rm -rf $@.partial
	$(INSTALL) --no-deps --only-binary=:all: --python-version 3.11 --platform manylinux2014_x86_64 \
		--target $@.partial --requirement $<
	rm -rf $@ && mv $@.partial $@

$(VENV)/overlays/cuda: tests/humming/requirements.txt | $(STAMPS)/torch
	rm -rf $@.partial
	$(INSTALL) --no-deps --target $@.partial --requirement $<
	rm -rf $@ && mv $@.partial $@
