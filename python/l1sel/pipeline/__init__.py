"""The stages of `select` and `compress`, and the order in which they run."""
