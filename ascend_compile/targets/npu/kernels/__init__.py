"""Triton kernels for Ascend. Its modules import triton, so import them only where a kernel is launched."""
