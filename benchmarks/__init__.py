"""Benchmarks: ratios to peers that are timed in turns within one run."""
