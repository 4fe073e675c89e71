"""Benchmarks by subject. Run one from the repository root: `python -m bench.<subject>.<name>`."""
