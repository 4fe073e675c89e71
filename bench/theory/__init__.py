"""Empirical checks of the sample-size and stability bounds."""
