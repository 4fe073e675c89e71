"""Loads checkpoints: finds the files, reads them, matches their keys, and fills a model."""
