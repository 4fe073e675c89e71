"""Modules, precomputed features and checkpoints, behind the `Source` protocol."""
