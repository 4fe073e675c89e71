"""Timings of every entry point, on synthetic inputs from small to large."""
