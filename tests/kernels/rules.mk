# triton-ascend takes the place of the triton package, so the vendor's toolchain lives apart and gets its own process.
TOOLCHAIN := $(CURDIR)/.venv-kernels
WITH_TOOLCHAIN := PYTHONPATH=$(TOOLCHAIN)/site
# The vendor's compiler takes most of the time, and its builds are independent.
KERNEL_PYTEST := $(PYTEST) $(ONE_BY_ONE) tests/kernels

.PHONY: test-kernels test-kernels-full

test-kernels: $(TOOLCHAIN)/.installed
	$(KERNEL_PYTEST) $(ARGS)
	$(WITH_TOOLCHAIN) $(KERNEL_PYTEST) $(ARGS)

test-kernels-full: test-kernels
	$(KERNEL_PYTEST) -m sweep $(ARGS)
	$(WITH_TOOLCHAIN) $(KERNEL_PYTEST) -m sweep $(ARGS)

$(TOOLCHAIN)/.installed: tests/kernels/rules.mk | .venv/.installed
	rm -rf $(TOOLCHAIN)
	$(BIN)/pip install --no-deps --target $(TOOLCHAIN)/site triton-ascend==3.2.0 ascendnpu-ir==1.2.0 pybind11
	touch $@
