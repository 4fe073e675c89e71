// Where the proximal solver steps next. An exact proximal step under the Hessian picks the signs;
// L-BFGS on those signs then corrects for what that Hessian leaves out: unsampled rows, the way
// since it was measured and, unless it is joint, the coupling between outputs.
#pragma once

#include "core/gauge.h"

namespace l1sel {

constexpr double kMinCurvature = 1e-14;

// Turns what the back end summed into damped, uncentred, symmetric blocks. `curvature_scale`
// shortens steps: the blocks omit the coupling between classes, so their steps overshoot.
template <class Lanes>
L1SEL_LANES void finish_blocks(Lanes& lanes, const ProximalState& s, double damping, double pull,
                               double curvature_scale) {
  lanes.groups(s.outputs, [&](auto& group, int k) {
    const WorkingSet set = s.sets[k];
    const int size = padded(set.block);
    const double* mean = s.mean + set.start;
    double *hessian = s.hessian(k), *diagonal = s.diagonal + set.start;
    for (int a = 0; a < size; ++a) {
      group.each(a + 1, [&](int b) {
        const double entry =
            a < set.block ? hessian[a * size + b] + set.mass * mean[a] * mean[b] : 0;
        hessian[a * size + b] = hessian[b * size + a] = curvature_scale * entry;
      });
    }
    group.each(size, [&](int a) {
      hessian[a * size + a] += damping * diagonal[a] + pull + kMinCurvature;
    });
    // Spilled weights step as if alone, so shorten their steps for moving together.
    const int spilled = set.count - set.block;
    const double scale = set.spill_scale > 0 ? set.spill_scale : sqrt(double(spilled));
    group.once([&] { s.sets[k].spill_scale = scale; });
    group.each(spilled, [&](int i) {
      const int t = set.block + i;
      diagonal[t] = (diagonal[t] + set.mass * mean[t] * mean[t]) * scale + pull + kMinCurvature;
    });
  });
}

template <class Lanes>
L1SEL_LANES void finish_joint(Lanes& lanes, const ProximalState& s, int64_t size, double damping,
                              double pull) {
  lanes.groups(int(size), [&](auto& group, int a) {
    double* row = s.hessians + a * size;
    group.each(a, [&](int b) { s.hessians[b * size + a] = row[b]; });
    group.once([&] { row[a] += 2 * damping * (row[a] + s.diagonal[a]) + pull + kMinCurvature; });
  });
}

// Output k's part of the quadratic model; or, if the Hessian is joint, all of it.
struct Block {
  int start, end;  // of the entries, with those that spill past the model
  Quadratic model;
  ActiveSet active_set;

  static L1SEL_SHARED int count(const ProximalState& s, const Progress& p) {
    return p.joint ? 1 : s.outputs;
  }

  L1SEL_SHARED Block(const ProximalState& s, const Progress& p, int k)
      : start(s.sets[k].start),
        end(p.joint ? p.entries : start + padded(s.sets[k].count)),
        model{p.joint ? p.entries : padded(s.sets[k].block), s.hessian(k), s.cost + start,
              s.trial_point + start, s.model_slope + start},
        active_set{s.sets[k].active_set, 1e-13, s.bases + k * s.block_area(), s.member + start,
                   s.scratch + int64_t(ActiveSet::kScratch) * k * s.max_block} {}

  template <class Lanes, class Body> L1SEL_LANES void each_spilled(Lanes& lanes, Body body) const {
    const int first = start + model.size;
    lanes.each(end - first, [&](int i) { body(first + i); });
  }
};

// Leaves the proximal point in `trial_point`, and its active set in `member`.
template <class Lanes>
L1SEL_LANES void proximal_step(Lanes& lanes, const ProximalState& s, const Progress& p) {
  lanes.each(p.entries,
             [&](int t) { s.trial_point[t] = s.point[t], s.model_slope[t] = s.slope[t]; });
  lanes.groups(Block::count(s, p), [&](auto& group, int k) {
    Block block(s, p, k);
    block.active_set.minimise(group, block.model, 2);
    group.once([&] { s.sets[k].active_set = block.active_set.shape; });
    block.each_spilled(group, [&](int t) {
      s.trial_point[t] =
          soft_threshold(s.point[t] * s.diagonal[t] - s.slope[t], s.cost[t]) / s.diagonal[t];
      s.member[t] = s.trial_point[t] != 0 ? 1 : 0;
    });
  });
}

// Leaves in `step` the proximal step, corrected by the two loops of L-BFGS on its active set.
template <class Lanes>
L1SEL_LANES void quasi_newton_step(Lanes& lanes, const ProximalState& s, const Progress& p) {
  constexpr int kMemory = ProximalState::kMemory;
  const int n = p.entries, pairs = min_of(p.pairs, s.memory);
  const double *member = s.member, *point = s.point, *trial_point = s.trial_point, *cost = s.cost;
  double *work = s.work, *step = s.step;
  const auto newest = [&](const float* history, int age) {
    return history + int64_t((p.pairs - 1 - age) % s.memory) * n;
  };

  // The proximal step is the blocks' answer to the residual, so only the first loop's change to the
  // residual, gathered in `work`, still has to be solved for.
  double inverse[kMemory], first[kMemory];
  lanes.each(n, [=, slope = s.slope](int t) {
    step[t] = member[t] * (slope[t] + cost[t] * sign(trial_point[t]));
    work[t] = 0;
  });
  for (int age = 0; age < pairs; ++age) {
    const float *point_change = newest(s.point_changes, age),
                *slope_change = newest(s.slope_changes, age);
    const double whole =
        lanes.sum(n, [=](int t) { return double(point_change[t]) * slope_change[t]; });
    const double on_face =
        lanes.sum(n, [=](int t) { return member[t] * point_change[t] * slope_change[t]; });
    // A pair that mostly moved weights now off the active set says little about it.
    inverse[age] = whole > 0 && fabs(on_face - whole) < whole / 2 ? 1 / on_face : 0;
    const double by = first[age] =
        inverse[age] * lanes.sum(n, [=](int t) { return point_change[t] * (step[t] - work[t]); });
    lanes.each(n, [=](int t) { work[t] += by * member[t] * slope_change[t]; });
  }
  lanes.groups(Block::count(s, p), [&](auto& group, int k) {
    const Block block(s, p, k);
    block.active_set.solve(group, block.model.size, work + block.start, step + block.start);
    block.each_spilled(group, [&](int t) { step[t] = work[t] / s.diagonal[t]; });
  });
  lanes.each(n, [=](int t) { step[t] += trial_point[t] - point[t]; });
  for (int age = pairs - 1; age >= 0; --age) {
    const float *point_change = newest(s.point_changes, age),
                *slope_change = newest(s.slope_changes, age);
    const double by = first[age] + inverse[age] * lanes.sum(n, [=](int t) {
      return member[t] * slope_change[t] * step[t];
    });
    lanes.each(n, [=](int t) { step[t] -= by * member[t] * point_change[t]; });
  }
  lanes.each(n, [=](int t) {
    const bool crosses = (cost[t] > 0) & ((point[t] + step[t]) * trial_point[t] <= 0);
    step[t] = crosses ? -point[t] : step[t];
  });
}

// The diagonal of the spilled weights is an estimate, which the last step corrects as L-BFGS scales
// its first matrix. `point_change` and `slope_change` are that step's changes of the point and of
// the slope.
template <class Lanes>
L1SEL_LANES void rescale_spilled(Lanes& lanes, const ProximalState& s, const float* point_change,
                                 const float* slope_change) {
  if (lanes.max(s.outputs, [&](int k) { return s.sets[k].count - s.sets[k].block; }) == 0) return;
  lanes.groups(s.outputs, [&](auto& group, int k) {
    const int first = s.sets[k].start + s.sets[k].block, count = s.sets[k].count - s.sets[k].block;
    const float *moved = point_change + first, *turned = slope_change + first;
    double* diagonal = s.diagonal + first;
    const double along = group.sum(count, [=](int t) { return double(moved[t]) * turned[t]; });
    const double across = group.sum(count, [=](int t) {
      return moved[t] == 0 ? 0 : double(turned[t]) * turned[t] / diagonal[t];
    });
    const double factor = along > 0 ? clamp(across / along, 1 / 1.5, 1.5) : 1;
    group.each(count, [=](int t) { diagonal[t] *= factor; });
    group.once([&] { s.sets[k].spill_scale *= factor; });
  });
}

// Fills `step`, and returns the change of the objective that its slope predicts.
template <class Lanes>
L1SEL_LANES double choose_step(Lanes& lanes, const ProximalState& s, Progress& p, bool softmax) {
  const auto predicted_change = [&] {
    if (softmax && !p.joint) centre_step(lanes, s, p.pull);
    return lanes.sum(p.entries, [&](int t) {
      return s.slope[t] * s.step[t] + s.cost[t] * (fabs(s.point[t] + s.step[t]) - fabs(s.point[t]));
    });
  };
  proximal_step(lanes, s, p);
  if (p.pairs > 0) {
    quasi_newton_step(lanes, s, p);
    const double scaled_prediction = predicted_change();
    if (scaled_prediction < 0) return scaled_prediction;
    p.pairs = 0;
  }
  lanes.each(p.entries, [&](int t) { s.step[t] = s.trial_point[t] - s.point[t]; });
  return predicted_change();
}

}  // namespace l1sel
