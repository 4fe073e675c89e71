// Step control of the proximal quasi-Newton solver. It never touches the rows: it leaves a Request,
// and advance() goes on once the back end has served it.
#pragma once

#include "core/certificate.h"
#include "core/direction.h"
#include "core/dual_correction.h"
#include "core/losses.h"
#include "core/working_sets.h"

namespace l1sel {

// What the back end's arithmetic can resolve.
struct Precision {
  double noise;            // relative changes of the objective below this are rounding
  double damping;          // relative, on the diagonal of the Hessian blocks
  int max_stalled_passes;  // passes without progress before giving up
};

template <class Real> L1SEL_SHARED Precision get_precision() {
  return sizeof(Real) == 4 ? Precision{1e-6, 1e-6, 30} : Precision{1e-13, 1e-10, 150};
}

// Regression targets share one unit, so that their losses still add up.
template <class Lanes>
L1SEL_LANES double get_common_target_unit(Lanes& lanes, const ProximalState& s) {
  const double unit = lanes.max(s.outputs, [&](int k) { return s.columns[s.width + k].unit; });
  return unit > 0 ? unit : 1;
}

// `CanCorrect` is whether the back end serves Request::kCorrectedGap.
template <class Lanes, bool CanCorrect = false> struct Proximal {
  Lanes& lanes;
  const Batch& batch;
  int m;
  const ProximalState& s;
  Precision precision;
  double logic_cost = 1;  // how costly the work in here is beside a pass, with a CPU as 1
  Progress p{};

  L1SEL_LANES bool softmax() const { return batch.softmax; }

  L1SEL_LANES double target_unit() const {
    return softmax() ? 1 : get_common_target_unit(lanes, s);
  }

  L1SEL_LANES HeadRow head_row(int k, double unit) const {
    return {batch, m, k, s.columns, softmax() ? 0 : s.columns[s.width + k].centre, unit};
  }

  // Call once `columns` and `class_frequencies` are filled.
  L1SEL_LANES void start() {
    const bool warm = batch.warm;
    const int features = s.width - 1;
    const bool intercept = batch.problems[m].intercept;
    const double unit = target_unit();
    p.pull = batch.pull[m];
    lanes.groups(s.outputs, [&](auto& group, int k) {
      double *costs = s.costs + k * s.width, *weights = s.weights + k * s.width;
      double* anchors = s.anchors + k * s.width;
      const HeadRow row = head_row(k, unit);
      row.fill_costs(group, costs);
      const double anchor_bias = p.pull > 0 ? row.load_anchor(group, costs, anchors) : 0;
      double bias = row.load_start(group, warm, costs, weights);
      if (softmax() && intercept && p.pull == 0 && (!warm || s.class_frequencies[k] == 0))
        bias = log(s.class_frequencies[k] + 1e-9);
      group.once([&] {
        weights[features] = bias;
        if (p.pull > 0) anchors[features] = anchor_bias;
        costs[features] = intercept ? 0 : kLocked;
      });
      group.each(s.width, [&](int j) { s.gradient[k * s.width + j] = 0; });
    });
    // Two classes have one logit between them. Keeping it in one row is sparser and no worse.
    if (softmax() && s.outputs == 2 && p.pull == 0) {
      lanes.each(s.width, [&](int j) {
        if (s.costs[s.width + j] == kLocked) return;
        s.weights[s.width + j] -= s.weights[j];
        s.weights[j] = 0, s.costs[j] = kLocked;
      });
    }
    const auto unpenalised = [&](int i) { return s.costs[i] < kNoPenalty && (i + 1) % s.width; };
    if (p.pull > 0)
      p.inflation = 1 / p.pull;
    else if (lanes.max(s.outputs * s.width, [&](int i) { return unpenalised(i) ? 1.0 : 0.0; }) > 0)
      p.inflation = -1;
    choose_working_sets(lanes, s, p, 0);
    p.objective = p.gap = p.best_objective = p.best_gap = p.correction_threshold = kLocked;
    p.stale = true;
    p.oversampling = 1;
    try_length(0);
    lanes.once([&] { *s.progress = p; });
  }

  L1SEL_LANES Request advance() {
    p = *s.progress;
    if (p.request == Request::kPass)
      after_pass();
    else if (p.request == Request::kFullGradient)
      after_full_gradient();
    else if (CanCorrect && p.request == Request::kCorrectedGap)
      after_corrected_gap();
    else
      after_curvature();
    lanes.once([&] { *s.progress = p; });
    return p.request;
  }

 private:
  L1SEL_LANES double get_target_gap() const {
    // Half of the tolerance is left for rounding the weights to the caller's precision.
    return batch.tolerance[m] / 2 * (p.objective + kObjectiveFloor);
  }

  L1SEL_LANES bool is_exhausted() const {
    return p.passes >= batch.max_iterations || p.idle_count >= precision.max_stalled_passes;
  }

  // A joint Hessian ends a fit in about ten passes, where blocks can take hundreds. It is computed
  // once the passes so far have cost a large fraction of it, both counted in multiply-adds.
  L1SEL_LANES bool is_joint_hessian_worthwhile() const {
    if (p.entries > s.max_joint || p.passes < 4 || p.inflation < 0) return false;
    if (lanes.max(s.outputs, [&](int k) { return s.sets[k].count - s.sets[k].block; }) > 0)
      return false;
    if (lanes.sum(s.outputs, [&](int k) { return s.sets[k].count > 0 ? 1.0 : 0.0; }) < 2)
      return false;
    const double size = p.entries, rows = double(batch.problems[m].count);
    const double pass = (rows + 500) * (3 * size + 25 * s.outputs);
    const double hessian_cost = size * size * (min_of(rows, 3 * size) / 2 + 2 * size);
    const bool nearly_done = !p.joint && p.gap < 100 * get_target_gap();
    return p.passes * pass >= (nearly_done ? 3 : 0.6) * logic_cost * hessian_cost;
  }

  // The plain gap falls half as many decades per pass as the true error. Once that error is far
  // below the target, a corrected gap is tried if it costs less than the passes still needed.
  L1SEL_LANES bool is_correction_worthwhile() const {
    if (!CanCorrect || !softmax() || p.inflation != 0 || p.length == 0) return false;
    const double error = -p.predicted_change, rows = double(batch.problems[m].count);
    const double passes_needed =
        2 * p.passes * log(p.gap / get_target_gap()) / log(p.objective / error);
    const double width = s.width, sampled_rows = double(get_corrected_row_count(s.width));
    const double cost = 2 + width * (sampled_rows + width / 3) / (4 * rows * s.outputs);
    // It exceeds the error 10 to 300 times, so the more that a failure costs, the longer it waits.
    if (!(error < min_of(get_target_gap() / (30 * cost), p.correction_threshold))) return false;
    return rows >= 2 * width && passes_needed > cost;
  }

  L1SEL_LANES_OUTLINED double compute_gap(int size, const double* cost, const double* point,
                                          const double* slope) {
    const double inflation = p.inflation < 0 ? kMaxInflation : p.inflation;
    const SmoothPart part{softmax(), p.loss, p.tail, p.pull, p.ridge, inflation};
    return min_of(compute_best_gap(lanes, size, cost, point, slope, part), p.objective);
  }

  // Adds the pull's gradient at `trial_point` to `slope`, and returns its term of the objective.
  L1SEL_LANES double add_pull(double* slope) {
    if (p.pull == 0) return 0;
    const auto anchor_offset = [&](int t) {
      return s.cell[t] < 0 ? 0 : s.trial_point[t] - s.anchors[s.cell[t]];
    };
    lanes.each(p.entries, [&](int t) { slope[t] += p.pull * anchor_offset(t); });
    return p.outside_ridge + p.pull / 2 * lanes.sum(p.entries, [&](int t) {
      return anchor_offset(t) * anchor_offset(t);
    });
  }

  L1SEL_LANES void try_length(double length) {
    lanes.each(p.entries, [&](int t) {
      s.trial_point[t] = s.point[t] + length * s.step[t];
      if (s.cell[t] >= 0) s.weights[s.cell[t]] = s.trial_point[t];
    });
    p.length = length;
    p.request = Request::kPass;
  }

  L1SEL_LANES_OUTLINED void take_step() {
    p.predicted_change = choose_step(lanes, s, p, softmax());
    try_length(p.predicted_change < 0 ? 1 : 0);
  }

  L1SEL_LANES void after_pass() {
    ++p.passes, ++p.age, ++p.idle_count;
    double* slope = s.work;
    lanes.each(p.entries, [&](int t) { slope[t] = s.cell[t] < 0 ? 0 : s.gradient[s.cell[t]]; });
    const double ridge = add_pull(slope);
    const double objective =
        s.sums[0] + ridge + compute_penalty(lanes, p.entries, s.cost, s.trial_point);

    if (p.length > 0) {
      double change = objective - p.objective;
      // Near the optimum the loss cannot resolve a step, but its slopes at both ends still can.
      if (fabs(change) <= precision.noise * p.objective) {
        change = lanes.sum(p.entries, [&](int t) {
          return (slope[t] + s.slope[t]) / 2 * (s.trial_point[t] - s.point[t]) +
                 s.cost[t] * (fabs(s.trial_point[t]) - fabs(s.point[t]));
        });
      }
      const double scaled_prediction = p.length * p.predicted_change;
      if (!(change <= 1e-4 * scaled_prediction)) {
        const double shorter =
            p.length * clamp(scaled_prediction / (2 * (scaled_prediction - change)), 0.1, 0.5);
        return try_length(shorter < 1e-12 || is_exhausted() ? 0 : shorter);
      }
      p.gain = max_of(p.gain, -p.predicted_change);
      const int64_t slot = int64_t(p.pairs++ % s.memory) * p.entries;
      lanes.each(p.entries, [&](int t) {
        s.point_changes[slot + t] = float(s.trial_point[t] - s.point[t]);
        s.slope_changes[slot + t] = float(slope[t] - s.slope[t]);
      });
      rescale_spilled(lanes, s, s.point_changes + slot, s.slope_changes + slot);
    }
    lanes.each(p.entries, [&](int t) { s.point[t] = s.trial_point[t], s.slope[t] = slope[t]; });
    p.loss = s.sums[0], p.tail = s.sums[1], p.ridge = ridge, p.objective = objective;
    p.gap = compute_gap(p.entries, s.cost, s.point, s.slope);

    if (p.objective < p.best_objective * (1 - precision.noise) || p.gap < 0.8 * p.best_gap) {
      p.best_objective = p.objective, p.best_gap = p.gap, p.idle_count = 0;
    }
    // A step far too long means that the sample missed rows that matter, as when few are in doubt.
    if (p.length > 0 && p.length < 0.05) p.oversampling = min_of(4 * p.oversampling, 1e6);
    p.stale |= p.length < 0.05 || p.age >= 50 || p.objective < 0.85 * p.curvature_objective;
    p.stale |= !p.joint && p.age >= 3 && is_joint_hessian_worthwhile();
    // Once steps gain little beside those before them, the weights outside may gain more.
    const bool has_slowed = p.length > 0 && -p.predicted_change < p.gain / 30;
    const bool settled = p.gap <= get_target_gap() || is_exhausted();
    if (settled && p.complete) return finish();
    const bool may_grow = !p.complete && (p.gap < p.full_gap / 30 || has_slowed);
    if (settled || p.stale || may_grow || is_correction_worthwhile())
      p.request = Request::kFullGradient;
    else
      take_step();
  }

  L1SEL_LANES void after_full_gradient() {
    const double inside = p.gap;
    if (p.pull > 0)
      lanes.each(s.outputs * s.width,
                 [&](int i) { s.gradient[i] += p.pull * (s.weights[i] - s.anchors[i]); });
    p.full_gap = p.gap = compute_gap(s.outputs * s.width, s.costs, s.weights, s.gradient);
    if (p.gap <= get_target_gap() || is_exhausted() || !(p.objective < kLocked)) return finish();
    if (is_correction_worthwhile()) return request_corrected_gap();
    p.gain = 0;
    // New working sets need a new Hessian, so these stay while most of the error lies inside them.
    const auto violation = [&](int i) {
      const double excess = fabs(s.gradient[i] + s.costs[i] * sign(s.weights[i]));
      const double left = s.weights[i] == 0 ? max_of(excess - s.costs[i], 0.0) : excess;
      return left * left;
    };
    const int cells = s.outputs * s.width;
    const double outside =
        lanes.sum(cells, [&](int i) { return s.entry[i] < 0 ? violation(i) : 0; });
    if (!p.stale && inside > get_target_gap() && outside <= lanes.sum(cells, violation) / 2)
      return take_step();
    p.best_gap = max_of(p.best_gap, p.gap > 2 * inside ? p.gap : 0);
    choose_working_sets(lanes, s, p, batch.problems[m].count);
    p.joint = is_joint_hessian_worthwhile();
    p.request = Request::kCurvature;
  }

  // Aiming inside the costs spends an eighth of the target gap, and absorbs the solve's error.
  L1SEL_LANES void request_corrected_gap() {
    const double penalty = compute_penalty(lanes, s.outputs * s.width, s.costs, s.weights);
    choose_gradient_change(lanes, s, penalty / (penalty + get_target_gap() / 8));
    p.request = Request::kCorrectedGap;
  }

  L1SEL_LANES void after_corrected_gap() {
    const int cells = s.outputs * s.width;
    lanes.each(cells, [&](int i) { s.work[i] += s.gradient[i]; });
    const auto shrink_gap = [&](double shrink) { return shrink * p.loss; };
    const double gap =
        s.sums[0] + compute_duality_gap(lanes, cells, s.costs, s.weights, s.work, 0, shrink_gap);
    if (gap <= get_target_gap()) return p.gap = gap, finish();
    // This gap falls in proportion to the error, unless a probability has turned negative.
    p.correction_threshold = -p.predicted_change * max_of(get_target_gap() / gap / 2, 0.01);
    take_step();
  }

  L1SEL_LANES void after_curvature() {
    if (p.joint)
      finish_joint(lanes, s, p.entries, precision.damping, p.pull);
    else
      finish_blocks(lanes, s, precision.damping, p.pull, softmax() && s.outputs > 2 ? 1.2 : 1);
    p.curvature_objective = p.objective;
    p.pairs = p.age = 0;
    p.stale = false;
    take_step();
    if (p.inflation < 0) measure_inflation();
  }

  // From the first Hessian blocks, before confident rows have taken curvature from them.
  L1SEL_LANES void measure_inflation() {
    lanes.groups(s.outputs, [&](auto& group, int k) {
      Block block(s, p, k);
      const double inflation = block.active_set.inflation(group, block.model, precision.damping);
      group.once([&] { s.sets[k].active_set = block.active_set.shape, s.work[k] = inflation; });
    });
    p.inflation = lanes.max(s.outputs, [&](int k) { return s.work[k]; });
  }

  L1SEL_LANES_OUTLINED void finish() {
    if (softmax() && p.pull == 0) {
      const double before = compute_penalty(lanes, s.outputs * s.width, s.costs, s.weights);
      fix_gauge(lanes, s);
      const double saved = before - compute_penalty(lanes, s.outputs * s.width, s.costs, s.weights);
      p.objective -= saved, p.gap = max_of(0.0, p.gap - saved);
    }
    const double unit = target_unit();
    lanes.groups(s.outputs, [&](auto& group, int k) {
      const double* weights = s.weights + k * s.width;
      head_row(k, unit).store(group, weights, weights[s.width - 1]);
    });
    lanes.once([&] {
      batch.outcomes[m] = {p.objective * unit * unit, p.gap / (p.objective + kObjectiveFloor),
                           double(p.passes)};
    });
    p.request = Request::kDone;
  }
};

}  // namespace l1sel
