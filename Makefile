PYTHON ?= python3
BIN := .venv/bin
TORCH := torch==2.13.0
NEWER_TORCH := torch==2.14.1 torchvision==0.29.1
VLLM := 0.36.0
OLDER_VLLM := vllm==0.35.0 orjson
# Tests of one file share their engines, and vLLM's must come last in each process.
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
# In larger portions, one process could get a whole run of slow tests.
ONE_BY_ONE := --dist load --maxschedchunk 1
# Builds warn of their own tools' deprecations, which a user can do nothing about.
INSTALL := PYTHONWARNINGS=ignore $(BIN)/pip install --quiet
EMULATE := $(BIN)/ascend-compile emulate
NATIVE_SOURCES := $(wildcard ops/*.cpp ops/*.h ascend_compile/emulator/*.[ch])

.PHONY: demo demo-npu emulator test test-npu test-quick test-full test-older-vllm test-torch-2.14 test-asan check-arm lint format docs benchmark estimate-kernels

demo: .venv/.installed
	@$(BIN)/python examples/vllm_chat.py

demo-npu: emulator
	@$(EMULATE) -- $(BIN)/python examples/vllm_ascend_chat.py

emulator: .venv/.installed
	@$(EMULATE) --install

# The linters and each installation keep only one core busy.
test:
	$(MAKE) --jobs=3 --output-sync lint emulator $(TOOLCHAIN)/.installed .venv-older-vllm/.installed
	$(MAKE) test-kernels test-npu test-older-vllm
	$(PYTEST)

# Each engine there has a process of its own, so tests need not stay with their file.
test-npu: emulator
	$(EMULATE) -- $(PYTEST) --dist worksteal tests/npu $(ARGS)

test-quick: .venv/.installed
	$(PYTEST) -m "not slow and not sweep" tests/passes tests/runtime

test-full: test test-kernels-full test-torch-2.14
	command -v chromium || (apt-get update && apt-get install --yes chromium)
	$(MAKE) test-npu ARGS="-m sweep"
	$(PYTEST) $(ONE_BY_ONE) -m sweep

# Does every patch fit it, and does an engine speculate? test-torch-2.14 runs all the tests on that vLLM.
test-older-vllm: .venv-older-vllm/.installed
	PYTHONPATH=$(CURDIR)/$(<D) $(PYTEST) tests/vllm/test_patches.py tests/vllm/test_speculation.py -k "doctor or ngram"

test-torch-2.14: .venv-torch-2.14/.installed
	$(subst $(BIN),$(<D)/bin,$(PYTEST)) $(ARGS)

# Python is not built with the sanitizer, so its runtime must load first. C++'s must too, for exceptions.
test-asan: .venv/.installed
	CXX="$(CXX) -fsanitize=address" ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		$(BIN)/pytest tests/runtime/test_*_kernel*.py tests/runtime/test_paged_attention.py $(ARGS)

check-arm: .venv/.installed
	for source in $(filter-out ops/replay.cpp,$(wildcard ops/*.cpp)); do \
		aarch64-linux-gnu-g++ -std=c++20 -O2 -fopenmp -isystem $(wildcard .venv/lib/*/site-packages/torch/include) \
			-c $$source -o /dev/null || exit; \
	done

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

docs: .venv/.installed
	$(BIN)/python -m tests.generated_docs

benchmark: .venv/.installed
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.passes

estimate-kernels: emulator
	ASCEND_COMPILE_EMULATOR_SHAPES_ONLY=1 $(EMULATE) -- $(BIN)/python -m benchmarks.attention
	ASCEND_COMPILE_EMULATOR_SHAPES_ONLY=1 $(EMULATE) -- $(BIN)/python -m benchmarks.expert_passes

# vLLM's wheel pins another torch and brings CUDA. Its source package, built for no device, does neither.
.venv/.vllm-$(VLLM):
	@echo "Installing torch and building vLLM in .venv, which takes a few minutes..."
	@$(PYTHON) -m venv .venv
	@$(INSTALL) --upgrade pip
	@$(INSTALL) $(TORCH) "setuptools>=78,<81" setuptools-scm setuptools-rust wheel cmake
	@VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$(VLLM) \
		$(INSTALL) --no-binary vllm --no-build-isolation vllm==$(VLLM) $(TORCH)
	@touch $@

.venv/.installed: .venv/.vllm-$(VLLM) pyproject.toml
	@echo "Installing ascend_compile in .venv..."
	@$(INSTALL) --editable ".[vllm,dev]" $(TORCH)
	@touch $@

.venv-older-vllm/.installed: | .venv/.installed
	$(INSTALL) --no-deps --no-compile --upgrade --target $(@D) $(OLDER_VLLM)
	find $(@D)/vllm -name '*.so' -delete
	touch $@

# This one has the older vLLM, from its own wheel. That wheel's GPU kernels are packages of their own, and stay out.
.venv-torch-2.14/.installed: .venv/.installed
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install $(NEWER_TORCH)
	$(BIN)/pip freeze --all --exclude-editable --exclude torch --exclude triton --exclude vllm > $(@D)/others.txt
	$(@D)/bin/pip install --no-deps --requirement $(@D)/others.txt $(OLDER_VLLM)
	$(@D)/bin/pip install --editable .
	touch $@

include tests/kernels/rules.mk
