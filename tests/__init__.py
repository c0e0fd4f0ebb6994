import gc

# Imports and tracing make much garbage, and each full collection walks all that has been imported.
gc.set_threshold(50_000)
