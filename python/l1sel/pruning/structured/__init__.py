"""Removes the units that the next layers need least, and refits those layers."""

from l1sel.pruning.structured.pools import prune_structured

__all__ = ["prune_structured"]
