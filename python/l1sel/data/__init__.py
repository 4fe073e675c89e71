"""Datasets, batching, splits, tasks and deduplication."""
