"""Capture and replay, which every target shares, with the memory plan and the input guard."""
