"""Sample sizes, stability and generalisation. docs/theory.md says which numbers are guarantees."""

from l1sel.theory.bounds import (
    excess_risk_rate,
    gap_bound,
    moment_bound,
    order,
    sparse_excess_risk_rate,
    support_stability_rate,
)
from l1sel.theory.leave_one_out import Stability, stability
from l1sel.theory.planning import Classification, Plan, Regression

__all__ = [
    "Classification",
    "Plan",
    "Regression",
    "Stability",
    "excess_risk_rate",
    "gap_bound",
    "moment_bound",
    "order",
    "sparse_excess_risk_rate",
    "stability",
    "support_stability_rate",
]
