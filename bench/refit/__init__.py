"""Benchmarks of the refitted head's quality."""
