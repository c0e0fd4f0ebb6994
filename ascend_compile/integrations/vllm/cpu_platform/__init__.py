"""A vLLM platform for CPUs, on which the engine runs our CPU target."""
