// The maths of Request::kCorrectedGap that does not touch the rows.
#pragma once

#include "core/proximal_state.h"

namespace l1sel {

// A few rows for each feature determine the correction, and more would only cost time.
L1SEL_SHARED int64_t get_corrected_row_count(int width) { return 3 * int64_t(width) + 500; }

// Leaves in `work` a change that makes `gradient` a subgradient of the penalty, with every cost
// scaled by `fraction`. Rows of probabilities keep their sum, so a feature's gradients must add up
// to 0 over the classes. The zero weights take up that difference as far as their costs allow.
template <class Lanes>
L1SEL_LANES void choose_gradient_change(Lanes& lanes, const ProximalState& s, double fraction) {
  const int cells = s.outputs * s.width;
  lanes.each(s.width, [&](int j) {
    for (int i = j; i < cells; i += s.width) s.work[i] = s.gradient[i];
    double shift = 0;
    for (int round = 0; round < 8; ++round) {
      double excess = 0, movable = 0;
      for (int i = j; i < cells; i += s.width) {
        const double limit = fraction * s.costs[i];
        excess += s.work[i] = s.weights[i] == 0 ? clamp(s.work[i] - shift, -limit, limit)
                                                : -limit * sign(s.weights[i]);
      }
      for (int i = j; i < cells; i += s.width)
        movable += s.weights[i] == 0 && s.work[i] * sign(excess) > -fraction * s.costs[i];
      shift = excess / max_of(movable, 1.0);
    }
    for (int i = j; i < cells; i += s.width) s.work[i] -= s.gradient[i];
  });
}

}  // namespace l1sel
