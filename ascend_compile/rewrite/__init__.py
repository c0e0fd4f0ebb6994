"""Matching and rewriting of functional ATen graphs. Knows none of our ops."""
