"""Passes that only the NPU target has."""
