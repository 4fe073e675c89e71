"""Reads and writes files: checkpoints, tables, text, images and exports."""
