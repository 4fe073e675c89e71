"""Benchmarks of the time, memory and error rate of `select`."""
