"""Each op as calls of torch_npu's operators or of our Triton kernels. Every module here is imported with the target."""
