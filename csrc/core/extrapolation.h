// Momentum for coordinate descent: a line search along the change since the previous sweep.
#pragma once

#include "core/quadratic.h"

namespace l1sel {

struct Extrapolation {
  double* history;  // (4, size): the previous sweep's point and slope, then the changes of both
  bool has_history = false;

  // Call after a sweep. It moves the point only to a lower objective.
  template <class Lanes> L1SEL_LANES void after_sweep(Lanes& lanes, const Quadratic& q) {
    const int size = q.size;
    double *point = q.point, *slope = q.slope, *previous = history;
    double *step = previous + 2 * size, *slope_change = step + size;
    const double* cost = q.cost;
    const bool is_first = !has_history;
    has_history = true;
    lanes.each(size, [=](int j) {
      step[j] = is_first ? 0 : point[j] - previous[j];
      slope_change[j] = is_first ? 0 : slope[j] - previous[size + j];
      previous[j] = point[j], previous[size + j] = slope[j];
    });
    const double curvature = lanes.sum(size, [=](int j) { return step[j] * slope_change[j]; });
    if (!(curvature > 0)) return;
    // The minimum over the present signs, halved while coordinates that cross zero outweigh it.
    double length = -lanes.sum(size, [=](int j) {
      return step[j] * (slope[j] + cost[j] * sign(point[j]));
    }) / curvature;
    for (int attempt = 0; attempt < 3; ++attempt, length /= 2) {
      const double change = lanes.sum(size, [=](int j) {
        return length * step[j] * (slope[j] + length * slope_change[j] / 2) +
               cost[j] * (fabs(point[j] + length * step[j]) - fabs(point[j]));
      });
      if (!(change < 0)) continue;
      return lanes.each(
          size, [=](int j) { point[j] += length * step[j], slope[j] += length * slope_change[j]; });
    }
  }
};

}  // namespace l1sel
