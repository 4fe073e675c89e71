"""Benchmarks of `compress`, `repair` and `shrink`."""
