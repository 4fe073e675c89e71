"""Refits every linear and convolution layer of a pruned network against the dense network."""

from l1sel.reconstruction.repair import repair_layers

__all__ = ["repair_layers"]
