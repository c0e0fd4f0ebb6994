"""Each op as launches of the native kernels in ops/. Every module here is imported with the target."""
