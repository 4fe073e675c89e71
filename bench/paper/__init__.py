"""Reproductions of the paper's four experiments."""
