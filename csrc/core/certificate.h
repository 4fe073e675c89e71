// The duality gap: a bound on how far an objective is above its optimum (docs/solvers.md).
#pragma once

#include "core/losses.h"

namespace l1sel {

// Below this standardised penalty, rounding hides whether a gradient lies inside it.
constexpr double kNoPenalty = 1e-6;

// The inflation of features that the arithmetic cannot tell apart. They are taken to differ by at
// least a billionth of their spread, or not at all.
constexpr double kMaxInflation = 1e18;

// Gaps are relative to the objective plus this, so that an exact fit can be certified.
constexpr double kObjectiveFloor = 1e-6;

template <class Lanes>
L1SEL_LANES double compute_penalty(Lanes& lanes, int size, const double* cost,
                                   const double* point) {
  return lanes.sum(size, [=](int i) { return cost[i] * fabs(point[i]); });
}

// The dual point is the residual, shrunk until every gradient lies inside its penalty.
// `shrink_gap(shrink)` bounds what that costs in the loss's conjugate. A weight without a penalty
// admits no such point. For it the bound is over optima within one standardised unit, and further
// by `inflation` (see ActiveSet::inflation), since nearly dependent features can need huge weights.
template <class Lanes, class ShrinkGap>
L1SEL_LANES double compute_duality_gap(Lanes& lanes, int size, const double* cost,
                                       const double* point, const double* slope, double inflation,
                                       ShrinkGap shrink_gap) {
  const double excess = lanes.max(size, [=](int i) {
    const double ratio = fabs(slope[i]) / max_of(cost[i], kNoPenalty);
    return cost[i] < kNoPenalty ? 0 : ratio;
  });
  const double kept = 1 / max_of(excess, 1.0);
  const double slack = lanes.sum(size, [=](int i) {
    const double dual = kept * slope[i];
    const double pull = fabs(dual + cost[i] * sign(point[i]));
    const double violation = point[i] == 0 ? max_of(pull - cost[i], 0.0) : pull;
    return cost[i] < kNoPenalty ? violation * (1 + inflation * violation / 2)
                                : dual * point[i] + cost[i] * fabs(point[i]);
  });
  return max_of(slack, 0.0) + shrink_gap(1 - kept);
}

// A pull makes the objective strongly convex: it lies above the parabola that touches it at
// `point`. This bound shrinks with the square of the gradient. `slope` includes the pull's.
template <class Lanes>
L1SEL_LANES double compute_strong_convexity_gap(Lanes& lanes, int size, const double* cost,
                                                const double* point, const double* slope,
                                                double pull) {
  if (!(pull > 0)) return kLocked;
  const double inverse = 1 / pull;
  return max_of(0.0, lanes.sum(size, [=](int i) {
    const double lowest = soft_threshold(pull * point[i] - slope[i], cost[i]) * inverse;
    const double move = lowest - point[i];
    return cost[i] * (fabs(point[i]) - fabs(lowest)) - move * (slope[i] + pull / 2 * move);
  }));
}

// What a pass has found of the smooth part of an objective.
struct SmoothPart {
  bool softmax;
  double loss, tail;   // means over the rows; see RowLoss
  double pull, ridge;  // the pull, and its term of the objective
  double inflation;
};

// The lower of the two bounds.
template <class Lanes>
L1SEL_LANES double compute_best_gap(Lanes& lanes, int size, const double* cost, const double* point,
                                    const double* slope, const SmoothPart& part) {
  const double gap =
      compute_duality_gap(lanes, size, cost, point, slope, part.inflation, [&](double shrink) {
        return SquaredLoss::shrink_gap(shrink, part.ridge, 0) +
               (part.softmax ? SoftmaxLoss::shrink_gap(shrink, part.loss, part.tail)
                             : SquaredLoss::shrink_gap(shrink, part.loss, part.tail));
      });
  return min_of(gap, compute_strong_convexity_gap(lanes, size, cost, point, slope, part.pull));
}

}  // namespace l1sel
