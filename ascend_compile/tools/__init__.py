"""The `ascend-compile` command."""
