"""Executors, which turn candidates and a block of rows into features."""
