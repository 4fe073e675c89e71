"""Batched sparse solvers: the interface to the compiled extensions, and solvers in torch."""
