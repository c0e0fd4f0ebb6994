"""vLLM as a caller of the pipeline. What is here serves any platform; `ascend` and `cpu_platform` each serve one."""

BACKEND = "ascend"
PASS_MANAGER = f"{__name__}.compiler.NoPasses"
