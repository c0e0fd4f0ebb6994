"""Passes that follow fusion, and make the graph ready to run."""
