// The Lasso, by coordinate descent on the Gram matrix.
#pragma once

#include "core/certificate.h"
#include "core/extrapolation.h"
#include "core/losses.h"
#include "core/quadratic.h"
#include "core/scaling.h"

namespace l1sel {

struct GramLasso {
  int width, outputs, size;
  int order;                  // of the Gram matrix: features, then targets, then a column of ones
  ColumnEstimate* estimates;  // (order)
  double* gram;     // (order, order): the lower triangle of weighted sums over shifted columns
  Column* columns;  // (order)
  double* hessian;  // (size, size)
  double* bases;    // (groups, size, size): each group of lanes solves one output at a time
  double* vectors;  // (groups, kVectors, size)
  Outcome* parts;   // (outputs), with gaps not yet relative

  static constexpr int kVectors = 5 + ActiveSet::kScratch;

  L1SEL_SHARED GramLasso(Arena& arena, int features, int targets, int groups)
      : width(features), outputs(targets), size(padded(width)), order(width + outputs + 1) {
    estimates = arena.take<ColumnEstimate>(order);
    gram = arena.take<double>(int64_t(order) * order);
    columns = arena.take<Column>(order);
    hessian = arena.take<double>(int64_t(size) * size);
    bases = arena.take<double>(int64_t(groups) * size * size);
    vectors = arena.take<double>(int64_t(groups) * kVectors * size);
    parts = arena.take<Outcome>(outputs);
  }

  L1SEL_SHARED double moment(int a, int b) const {
    return gram[int64_t(max_of(a, b)) * order + min_of(a, b)] / gram[int64_t(order) * order - 1];
  }

  // The mean product of two standardised columns.
  L1SEL_SHARED double product(int a, int b) const {
    const double mean_a = moment(order - 1, a), mean_b = moment(order - 1, b);
    const Column &p = columns[a], &q = columns[b];
    return (moment(a, b) - mean_a * mean_b) * p.factor * q.factor +
           (mean_a * p.factor + p.offset) * (mean_b * q.factor + q.offset);
  }

  // Call once `gram` is summed. False if it is not finite.
  template <class Lanes> L1SEL_LANES bool prepare(Lanes& lanes, const Batch& batch, int m) const {
    if (!(lanes.sum(order, [&](int j) { return moment(j, j); }) < kLocked)) return false;
    lanes.each(order - 1, [&](int j) {
      columns[j] = standardise(estimates[j], moment(order - 1, j), moment(j, j),
                               batch.problems[m].intercept, j < width ? batch.resolution : 0);
    });
    lanes.groups(size, [&](auto& group, int a) {
      group.each(a + 1, [&](int b) {
        const double entry = a < width ? 2 * product(a, b) + (a == b ? batch.pull[m] : 0) : 0;
        hessian[int64_t(a) * size + b] = hessian[int64_t(b) * size + a] = entry;
      });
    });
    return true;
  }

  // `rounding` is the relative error of the Gram matrix's entries.
  template <class Lanes>
  L1SEL_LANES void solve(Lanes& lanes, const Batch& batch, int m, int k, int group,
                         double rounding) const {
    double* cost = vectors + int64_t(group) * kVectors * size;
    double *point = cost + size, *slope = point + size, *origin = slope + size;
    double* member = origin + size;
    const Quadratic q{size, hessian, cost, point, slope};
    ActiveSet active_set{{0, 0},
                         max_of(1e-13 * size, 4 * sqrt(double(size)) * rounding),
                         bases + int64_t(group) * size * size,
                         member,
                         member + size};

    const Column target = columns[width + k];
    const HeadRow head{batch, m, k, columns, target.centre, target.unit > 0 ? target.unit : 1};
    lanes.each(size, [&](int j) { cost[j] = kLocked, point[j] = member[j] = slope[j] = 0; });
    head.fill_costs(lanes, cost);
    head.load_start(lanes, batch.warm && target.unit > 0, cost, point);

    // A pull is a sum of squares, so it joins the loss. Centring leaves the bias on its own.
    const double pull = batch.pull[m], *anchor = slope;
    const double anchor_bias = head.load_anchor(lanes, cost, slope);
    const double bias = pull / (2 + pull) * anchor_bias;
    lanes.each(size, [&](int j) {
      origin[j] = j < width ? -2 * product(width + k, j) - pull * anchor[j] : 0;
    });
    const double null_loss =
        product(width + k, width + k) + bias * anchor_bias +
        pull / 2 * lanes.sum(size, [=](int j) { return anchor[j] * anchor[j]; });
    const auto recompute_slope = [&] {
      lanes.each(size, [=](int j) { slope[j] = origin[j]; });
      lanes.template combine<1>(Matrix{hessian, size, size, size}, point, slope);
    };

    double objective = 0, gap = 0, inflation = 0;
    const auto certified = [&] {
      const double gain = lanes.sum(size, [=](int j) { return point[j] * (slope[j] + origin[j]); });
      const double loss = max_of(null_loss + gain / 2, 0.0);
      objective = loss + compute_penalty(lanes, size, cost, point);
      gap = compute_duality_gap(lanes, size, cost, point, slope, inflation, [=](double shrink) {
        return SquaredLoss::shrink_gap(shrink, loss, loss);
      });
      gap = min_of(min_of(gap, objective),
                   compute_strong_convexity_gap(lanes, size, cost, point, slope, pull));
      return gap <= batch.tolerance[m] / 4 * (objective + kObjectiveFloor);
    };

    // Plain sweeps until they have cost what exact steps on their support would. Without a penalty
    // the certificate is weaker, so exact steps always follow.
    recompute_slope();
    int iterations = 0;
    bool done = false;
    Extrapolation extrapolation{active_set.basis};  // which is idle until the exact steps
    for (int support = 0;
         !done && iterations < min_of(8 + support / Lanes::kSerialCost, batch.max_iterations);) {
      support = sweep(lanes, q, false, iterations);
      done = ++iterations % 2 == 0 && certified();
      if (done) recompute_slope(), done = certified();  // extrapolation magnifies its rounding
      if (!done) extrapolation.after_sweep(lanes, q);
      lanes.checkpoint();
    }
    const bool unpenalised =
        lanes.max(size, [=](int j) { return cost[j] < kNoPenalty ? 1.0 : 0.0; }) > 0;
    if (unpenalised) {
      active_set.update_members(lanes, q);
      inflation = pull > 0 ? 1 / pull : active_set.inflation(lanes, q, active_set.damping);
      done = inflation * rounding * rounding > 1;  // which only float64 can resolve
    }
    double lowest = kLocked;
    for (int idle_count = 0; !done && idle_count < 8 && iterations < batch.max_iterations;
         ++iterations) {
      active_set.minimise(lanes, q, 4);
      recompute_slope();
      done = certified();
      idle_count = objective < lowest * (1 - 1e-12) ? 0 : idle_count + 1;
      lowest = min_of(lowest, objective);
      lanes.checkpoint();
    }
    certified();
    // With a Gram matrix that rounding made indefinite, the weights can diverge.
    if (!(objective < kLocked)) {
      lanes.each(size, [=](int j) { point[j] = 0; });
      recompute_slope();
      certified();
    }

    gap += rounding * (1 + inflation * rounding) *
           (1 + lanes.sum(size, [=](int j) { return point[j] * point[j]; }));
    head.store(lanes, point, bias);
    const double square =
        pull > 0 ? head.target_unit * head.target_unit : target.unit * target.unit;
    lanes.once([&] { parts[k] = {objective * square, gap * square, double(iterations)}; });
  }

  template <class Lanes> L1SEL_LANES Outcome outcome(Lanes& lanes) const {
    const double objective = lanes.sum(outputs, [&](int k) { return parts[k].objective; });
    const double gap = lanes.sum(outputs, [&](int k) { return parts[k].gap; });
    const double variance = lanes.sum(
        outputs, [&](int k) { return columns[width + k].unit * columns[width + k].unit; });
    return {objective, gap == 0 ? 0 : gap / (objective + kObjectiveFloor * variance),
            lanes.max(outputs, [&](int k) { return parts[k].iterations; })};
  }
};

// A typical error of the Gram matrix when short sums in Real are added in float64. The errors
// of many sums average out, unless a few heavy rows outweigh the rest.
template <class Real> L1SEL_SHARED double estimate_gram_rounding(const Problem& problem) {
  const int64_t rows = problem.row_weights ? 0 : problem.count;
  return sizeof(Real) == 8 ? 1e-16 : 6e-8 * sqrt(256.0 / double(clamp<int64_t>(rows, 256, 8192)));
}

}  // namespace l1sel
