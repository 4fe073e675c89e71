// Chooses the weights that the next passes may change: the nonzero ones, and those closest to
// entering.
#pragma once

#include "core/proximal_state.h"

namespace l1sel {

// Output k's weights, in the order in which they join its working set.
struct EntryOrder {
  const double *weights, *gradient, *costs;
  int features;

  L1SEL_SHARED EntryOrder(const ProximalState& s, int k)
      : weights(s.weights + k * s.width),
        gradient(s.gradient + k * s.width),
        costs(s.costs + k * s.width),
        features(s.width - 1) {}

  L1SEL_SHARED bool has_bias() const { return costs[features] < kLocked; }

  // In [0, 1]; a zero weight wants to move from 1/2 up. Negative for the rest.
  L1SEL_SHARED double score(int j) const {
    const double pull = fabs(gradient[j]) / (fabs(gradient[j]) + costs[j] + 1e-300);
    return ((weights[j] == 0) & (costs[j] < kLocked)) ? pull : -1;
  }

  template <class Lanes> L1SEL_LANES int count_from(Lanes& lanes, double threshold) const {
    return int(lanes.sum(features, [&](int j) { return score(j) >= threshold ? 1.0 : 0.0; }));
  }
};

template <class Lanes>
L1SEL_LANES void size_working_set(Lanes& lanes, const ProximalState& s, int k, double pull,
                                  int64_t rows) {
  const EntryOrder row(s, k);
  const int nonzero =
      int(lanes.sum(row.features, [&](int j) { return row.weights[j] != 0 ? 1.0 : 0.0; }));
  // With many rows, passes over them cost more than a larger Hessian. With enough to determine all
  // weights, those whose gradient dwarfs their penalty are sure to stay.
  const int sure = rows > s.width ? row.count_from(lanes, 0.997) : 0;
  // If nearly all of the last set has stayed nonzero, and many more weights violate their penalty,
  // the support is far larger still.
  const int expected =
      rows && nonzero > 0.85 * s.sets[k].count ? row.count_from(lanes, 0.5) / 4 : 0;
  const int growth = clamp(expected, nonzero / 2, nonzero);
  const int room = max_of(max_of(12, sure), max_of(growth, int(sqrt(double(rows)) / 8)));
  double threshold = rows ? 0 : 2;
  int joining = row.count_from(lanes, threshold);
  if (joining > room) {
    // A weight whose gradient is under two thirds of its penalty is not about to move.
    joining = row.count_from(lanes, threshold = 0.4);
    double too_high = 1;
    for (int halving = 0; halving < 40 && joining > room + 8; ++halving) {
      const double middle = (threshold + too_high) / 2;
      const int count = row.count_from(lanes, middle);
      if (count >= room)
        threshold = middle, joining = count;
      else
        too_high = middle;
    }
  }
  const int count = row.has_bias() + nonzero + joining;
  lanes.once([&] { s.resize_set(k, count, threshold, pull, rows > 0); });
}

// Sets that are mostly outside their blocks, and large enough for dense passes, save nothing by
// excluding weights. Each of their changes would also discard the quasi-Newton pairs.
template <class Lanes>
L1SEL_LANES void complete_dense_sets(Lanes& lanes, const ProximalState& s, double pull) {
  const double entries = lanes.sum(s.outputs, [&](int k) { return s.sets[k].count; });
  const double in_blocks = lanes.sum(s.outputs, [&](int k) { return s.sets[k].block; });
  if (3 * entries <= s.outputs * s.width || 2 * in_blocks > entries) return;
  lanes.groups(s.outputs, [&](auto& group, int k) {
    const double* costs = s.costs + k * s.width;
    const double count = group.sum(s.width, [=](int j) { return costs[j] < kLocked ? 1.0 : 0.0; });
    group.once([&] { s.resize_set(k, int(count), 0, pull, true); });
  });
}

template <class Lanes>
L1SEL_LANES void fill_working_set(Lanes& lanes, const ProximalState& s, int k) {
  const EntryOrder row(s, k);
  const WorkingSet set = s.sets[k];
  int* cell = s.cell + set.start;
  lanes.each(padded(set.count), [&](int t) { cell[t] = -1; });
  lanes.each(s.width, [&](int j) { s.entry[k * s.width + j] = -1; });
  int filled = row.has_bias();
  if (filled) lanes.once([&] { cell[0] = k * s.width + row.features; });
  const auto put = [&](int slot, int j) { cell[filled + slot] = k * s.width + j; };
  filled += lanes.compact(row.features, [&](int j) { return row.weights[j] != 0; }, put);
  lanes.compact(row.features, [&](int j) { return row.score(j) >= set.threshold; }, put);
}

// `rows` is those behind the gradient. With none yet, the sets hold the nonzero weights alone.
template <class Lanes>
L1SEL_LANES_OUTLINED void choose_working_sets(Lanes& lanes, const ProximalState& s, Progress& p,
                                              int64_t rows) {
  lanes.groups(s.outputs, [&](auto& group, int k) { size_working_set(group, s, k, p.pull, rows); });
  if (rows) complete_dense_sets(lanes, s, p.pull);
  lanes.once([&] {
    for (int k = 1; k < s.outputs; ++k)
      s.sets[k].start = s.sets[k - 1].start + padded(s.sets[k - 1].count);
  });
  p.entries = s.sets[s.outputs - 1].start + padded(s.sets[s.outputs - 1].count);
  p.complete = lanes.max(s.outputs, [&](int k) { return s.sets[k].threshold; }) == 0;
  lanes.groups(s.outputs, [&](auto& group, int k) { fill_working_set(group, s, k); });
  lanes.each(p.entries, [&](int t) {
    const int at = s.cell[t];
    s.cost[t] = at < 0 ? kLocked : s.costs[at];
    s.point[t] = at < 0 ? 0 : s.weights[at];
    s.slope[t] = at < 0 ? 0 : s.gradient[at];
    s.step[t] = s.member[t] = s.mean[t] = 0;
    s.diagonal[t] = 1;
    if (at >= 0) s.entry[at] = t;
  });
  if (p.pull > 0)
    p.outside_ridge = p.pull / 2 * lanes.sum(s.outputs * s.width, [&](int i) {
      return s.entry[i] < 0 ? s.anchors[i] * s.anchors[i] : 0;
    });
}

}  // namespace l1sel
