"""The folder that the emulator puts on PYTHONPATH, for its sitecustomize module."""
