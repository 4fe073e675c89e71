// A softmax ignores a shift of one feature's weights in all classes; only the penalty sees it, and
// is least between their two middle values. Steps by class find that shift slowly, so it is taken
// directly.
#pragma once

#include "core/proximal_state.h"

namespace l1sel {

struct MedianInterval {
  double low, high;
};

// Both are 0 unless nearly all values are nonzero, which keeps sparse heads cheap.
template <class Value> L1SEL_SHARED MedianInterval find_median_interval(int count, Value value) {
  int zeros = 0;
  for (int k = 0; k < count; ++k) zeros += value(k) == 0;
  MedianInterval middle{0, 0};
  for (int k = 0; k < count && zeros <= 1; ++k) {
    int rank = 0;
    for (int other = 0; other < count; ++other)
      rank += other < k ? value(other) <= value(k) : value(other) < value(k);
    if (rank == (count - 1) / 2) middle.low = value(k);
    if (rank == count / 2) middle.high = value(k);
  }
  return middle;
}

// With a pull the best shift is unique. `drift` is the one that the pull alone would ask for, and
// each value that the shift passes moves that by `step`.
template <class Value>
L1SEL_SHARED double compute_pulled_shift(int count, Value value, double drift, double step) {
  double shift = drift - count * step;
  for (int k = 0; k < count; ++k) {
    int below = 0;
    for (int other = 0; other < count; ++other) below += value(other) < value(k);
    shift = max_of(shift, min_of(value(k), drift - (2 * below - count) * step));
  }
  return shift;
}

// Halfway between the middle values every class stays free to move, which suits the Hessian blocks.
template <class Lanes>
L1SEL_LANES void centre_step(Lanes& lanes, const ProximalState& s, double pull) {
  constexpr int kMaxOutputs = 16;  // larger heads are too sparse to gain
  if (s.outputs > kMaxOutputs) return;
  lanes.each(s.width - (pull == 0), [&](int j) {
    int entry[kMaxOutputs];
    double target[kMaxOutputs];
    for (int k = 0; k < s.outputs; ++k) entry[k] = s.entry[k * s.width + j];
    for (int k = 0; k < s.outputs; ++k)
      if (entry[k] < 0) return;
    for (int k = 0; k < s.outputs; ++k) target[k] = s.point[entry[k]] + s.step[entry[k]];
    const auto value = [&](int k) { return target[k]; };
    double shift = 0;
    if (pull > 0) {
      for (int k = 0; k < s.outputs; ++k) shift += target[k] - s.anchors[k * s.width + j];
      shift = compute_pulled_shift(s.outputs, value, shift / s.outputs,
                                   s.costs[j] / (pull * s.outputs));
    } else {
      const MedianInterval middle = find_median_interval(s.outputs, value);
      shift = (middle.low + middle.high) / 2;
    }
    for (int k = 0; k < s.outputs && shift != 0; ++k)
      s.step[entry[k]] = (target[k] - shift) - s.point[entry[k]];
  });
}

// Of the equally good heads, picks one that is sparsest, and always the same one.
template <class Lanes> L1SEL_LANES void fix_gauge(Lanes& lanes, const ProximalState& s) {
  lanes.each(s.width, [&](int j) {
    double* weights = s.weights + j;
    for (int k = 0; k < s.outputs; ++k)
      if (s.costs[k * s.width + j] == kLocked) return;
    const auto value = [&](int k) { return weights[k * s.width]; };
    double shift = 0;
    if (j < s.width - 1)
      shift = find_median_interval(s.outputs, value).low;
    else
      for (int k = 0; k < s.outputs; ++k) shift += value(k) / s.outputs;
    for (int k = 0; k < s.outputs; ++k) weights[k * s.width] -= shift;
  });
}

}  // namespace l1sel
