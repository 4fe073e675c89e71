"""Other ways to pick a candidate. For every score, higher is better; see docs/baselines.md."""

from l1sel.baselines.fisher import sfda
from l1sel.baselines.folds import cross_validation
from l1sel.baselines.log_evidence import logme
from l1sel.baselines.pairs import parc
from l1sel.baselines.transfer import transfer_score

__all__ = ["cross_validation", "logme", "parc", "sfda", "transfer_score"]
