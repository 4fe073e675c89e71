"""Timing, table output, networks and data loaders that the benchmarks share."""
