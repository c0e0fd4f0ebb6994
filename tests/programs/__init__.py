"""A Hypothesis strategy that writes whole programs, and an oracle that compares them, compiled, with eager."""
