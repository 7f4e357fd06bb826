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
# The releases of Triton that the hosts pin.
MORE_OVERLAYS += $(addprefix $(VENV)/overlays/triton-,3.3.1 3.5.1)
# Without micromamba, its tests use the llama-server on the PATH, or skip.
LLAMA_CPP := $(if $(shell command -v micromamba),$(STAMPS)/llama.cpp)
# Tests start many child processes, which would each compile torch and Transformers again.
PYTEST := env -u PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX="$(CURDIR)/$(VENV)/pycache" \
	$(BIN)/python -m pytest -n 2 --dist loadfile

USE_TRANSFORMERS := tests/adapters tests/api/test_agent.py tests/check/test_broken_files.py \
	tests/engines/test_images.py tests/engines/test_reuse.py tests/engines/test_load_model.py tests/formats/test_older_gpus.py \
	tests/humming/test_embedded.py tests/smoke/test_reply.py

SHARDS := core pytorch autodeploy serving reuse speculation kernels smoke
SHARD_core := --ignore=tests/host
SHARD_pytorch := tests/host/pytorch
SHARD_autodeploy := tests/host/autodeploy
SHARD_serving := tests/host/serving
SHARD_reuse := tests/host/reuse
SHARD_speculation := tests/host/speculation
SHARD_smoke := tests/host/test_smoke_url.py
SHARD_kernels := tests/host/fused $(filter-out $(SHARD_smoke),$(wildcard tests/host/test_*.py))

.PHONY: setup demo test test-host test-compat test-full test-gpu lint
.NOTPARALLEL:
# Only a pattern rule needs these, so make would otherwise try to delete them after use.
.SECONDARY: $(MORE_OVERLAYS)

setup: $(STAMPS)/tests $(OVERLAYS) $(VENV)/overlays/numpy $(VENV)/overlays/quantizers $(LLAMA_CPP)

demo: $(STAMPS)/package
	$(BIN)/python examples/demo.py

test: setup
	$(BIN)/python -m tests.fixtures
	$(PYTEST) -m "not slow and not gpu and not host"
	@echo "Skipped: TensorRT-LLM's source (make test-host), Transformers 4.57 (make test-compat), slow cases (make test-full) and the GPU (make test-gpu)."

# These choose their own Transformers, in child processes.
test-host: setup
	$(BIN)/python -m tests.host
	$(BIN)/python -m tests.fixtures
	$(PYTEST) -m "host and not slow and not gpu"

test-compat: setup
	$(BIN)/python -m tests.fixtures
	PYTHONPATH="$(CURDIR)/$(HOST_OVERLAY)" $(PYTEST) -m "not slow and not gpu and not host" $(USE_TRANSFORMERS)

test-full: test test-compat test-host $(addprefix test-full-,$(SHARDS))

# Each shard has slow cases only, and takes at most 30 minutes on two cores.
test-full-%: setup $(MORE_OVERLAYS) $(VENV)/overlays/cuda
	$(if $(SHARD_$*),,$(error the shards are: $(SHARDS)))
	$(if $(filter core,$*),,$(BIN)/python -m tests.host)
	$(BIN)/python -m tests.fixtures
	$(PYTEST) -m "slow and not gpu" $(SHARD_$*)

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

$(VENV)/overlays/triton-%: | $(STAMPS)/torch
	rm -rf $@.partial
	$(INSTALL) --no-deps --target $@.partial triton==$*
	mv $@.partial $@

# The hosts pin numpy<2, so their processes get it.
$(VENV)/overlays/numpy: | $(STAMPS)/torch
	rm -rf $@.partial
	$(INSTALL) --no-deps --target $@.partial numpy==1.26.4 scipy==1.15.3 opencv-python-headless==4.11.0.86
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
