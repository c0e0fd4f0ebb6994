"""The pipeline, its cache, the compiled artefact, and what can be captured."""
