"""Fits linear heads, and decides whether a refit replaces the original head."""
