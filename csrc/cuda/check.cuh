// Certifies a returned head again, in float64 and from the caller's own features, which it reads
// once. It uses none of the fits' sums, so a fault in those cannot pass as convergence.
//
// The objective is that of the returned weights. The lower bound comes from the same weights before
// they were rounded; any weights give a valid bound.
#pragma once

#include "core/certificate.h"
#include "core/losses.h"
#include "core/scaling.h"
#include "cuda/gradient.cuh"

namespace l1sel::cuda {

// A team takes a slab of rows at a time, which stays in the cache between its two uses.
template <class Real> struct Check {
  Problem problem;
  int outputs, width;
  int order;   // of the columns: features, a column of ones, and then any real targets
  int splits;  // of a slab's rows, so that a small head has work for every thread
  int64_t slab;
  Real* returned;   // (slab, outputs): the outputs of the returned head
  Real* residuals;  // the same of the unrounded head; then its weighted derivatives
  Real* losses;     // (3, slab): sums of the two heads' losses, and of the unrounded one's tails
  Real* sums;       // (splits, outputs + 2, order): each column by each residual, by 1, by itself
  Column* columns;  // (order)
  Real *cost, *anchor, *point, *slope;  // (outputs, width + 1), standardised

  static L1SEL_SHARED bool accepts(const Batch&, const Problem&) { return true; }

  static L1SEL_SHARED bool is_needed(const Batch& batch, int m) {
    return batch.outcomes[m].iterations > 0 && !batch.verified[m];
  }

  L1SEL_SHARED Check(Arena& arena, const Batch& batch, const Problem& of, int blocks)
      : problem(of),
        outputs(batch.outputs),
        width(int(of.width)),
        order(width + 1 + (batch.softmax ? 0 : outputs)),
        splits(int(max_of<int64_t>(1, int64_t(blocks) * kBlock / (int64_t(outputs) * order)))),
        slab(min_of<int64_t>(of.count, int64_t(blocks) * kBlock)) {
    returned = arena.take<Real>(slab * outputs), residuals = arena.take<Real>(slab * outputs);
    losses = arena.take<Real>(3 * slab);
    sums = arena.take<Real>(splits * cells());
    columns = arena.take<Column>(order);
    Real** heads[] = {&cost, &anchor, &point, &slope};
    for (Real** head : heads) *head = arena.take<Real>(int64_t(outputs) * (width + 1));
  }

  L1SEL_DEVICE void run(const Team& team, const Batch& batch, int m) const {
    batch.doubles ? read<double>(team, batch, m) : read<float>(team, batch, m);
    if (team.is_leader()) write_certificate(batch, m);
  }

 private:
  L1SEL_SHARED int64_t cells() const { return int64_t(outputs + 2) * order; }

  static L1SEL_DEVICE const double* unrounded(const Batch& batch, int m, int k) {
    return batch.unrounded + batch.head_row(m, k) * (batch.max_width + 1);
  }

  static L1SEL_DEVICE double returned_bias(const Batch& batch, int m, int k) {
    const double bias = batch.bias[batch.head_row(m, k)];
    return batch.doubles ? bias : double(float(bias));
  }

  template <class Source> L1SEL_DEVICE const Source* features(int64_t i) const {
    return static_cast<const Source*>(problem.x) + problem.row(i) * problem.stride;
  }

  template <class Source> L1SEL_DEVICE double value(const Batch& batch, int64_t i, int j) const {
    if (j < width) return features<Source>(i)[j];
    return j == width ? 1 : batch.targets[problem.row(i) * outputs + (j - width - 1)];
  }

  // Columns are summed less their first value, which leaves a constant one exactly zero.
  template <class Source> L1SEL_DEVICE double shift(const Batch& batch, int j) const {
    return j == width ? 0 : value<Source>(batch, 0, j);
  }

  template <class Source>
  L1SEL_OUTLINED void read(const Team team, const Batch& batch, int m) const {
    team.each(3 * slab, [&](int64_t i) { losses[i] = 0; });
    team.each(splits * cells(), [&](int64_t i) { sums[i] = 0; });
    for (int64_t first = 0; first < problem.count; first += slab) {
      const int64_t rows = min_of(slab, problem.count - first);
      find_outputs<Source>(team, batch, m, first, rows);
      team.each(rows, [&](int64_t row) { add_losses(batch, first + row, row); });
      team.each(int64_t(splits) * outputs * order,
                [&](int64_t item) { add_sums<Source>(batch, first, rows, item); });
    }
    team.each(cells(), [&](int64_t cell) {
      for (int split = 1; split < splits; ++split) sums[cell] += sums[split * cells() + cell];
      sums[cell] /= double(problem.count);
    });
    team.each(order, [&](int64_t j) {
      const Real* moments = sums + int64_t(outputs) * order + j;
      columns[j] = standardise({shift<Source>(batch, int(j)), 1}, moments[0], moments[order],
                               problem.intercept, j < width ? batch.resolution : 0);
    });
  }

  // Four lanes share one output of one row, so that they read adjacent features.
  template <class Source>
  L1SEL_DEVICE void find_outputs(const Team& team, const Batch& batch, int m, int64_t first,
                                 int64_t rows) const {
    const int64_t items = rows * outputs;
    team.each(ceil_div(4 * items, kWarp) * kWarp, [&](int64_t lane) {
      const int64_t item = min_of(lane / 4, items - 1);
      const int k = int(item % outputs);
      const Source* x = features<Source>(first + item / outputs);
      const double *weight = batch.weights(m, k), *exact = unrounded(batch, m, k);
      double own = 0, other = 0;
#pragma unroll 4
      for (int j = int(lane % 4); j < width; j += 4)
        own += weight[j] * x[j], other += exact[j] * x[j];
      for (int by = 1; by < 4; by *= 2)
        own += shuffle_xor(own, by), other += shuffle_xor(other, by);
      if (lane != 4 * item) return;
      returned[item] = own + returned_bias(batch, m, k);
      residuals[item] = other + exact[batch.max_width];
    });
  }

  L1SEL_DEVICE void add_losses(const Batch& batch, int64_t i, int64_t slot) const {
    const int64_t row = problem.row(i);
    const auto target = [&](int k) {
      return batch.labels ? double(batch.labels[row] == k) : batch.targets[row * outputs + k];
    };
    const auto evaluate = [&](Real* z) {
      const auto output = [=](int k) -> Real& { return z[k]; };
      return batch.softmax ? SoftmaxLoss::evaluate_soft<ScalarMath, Real>(outputs, output, target)
                           : SquaredLoss::evaluate<ScalarMath, Real>(outputs, output, target);
    };
    const double weight = problem.row_weight(i);
    const RowLoss<Real> exact = evaluate(residuals + slot * outputs);
    losses[slot] += weight * evaluate(returned + slot * outputs).loss;
    losses[slab + slot] += weight * exact.loss, losses[2 * slab + slot] += weight * exact.tail;
    for (int k = 0; k < outputs; ++k) residuals[slot * outputs + k] *= weight;
  }

  // One column by one residual, over one split of the slab. Output 0 takes the moments too.
  template <class Source>
  L1SEL_DEVICE void add_sums(const Batch& batch, int64_t first, int64_t rows, int64_t item) const {
    const int j = int(item % order), k = int(item / order % outputs);
    const int64_t split = item / order / outputs;
    if (k > 0 && j > width) return;
    const double origin = shift<Source>(batch, j);
    double product = 0, mean = 0, square = 0;
#pragma unroll 4
    for (int64_t row = split; row < rows; row += splits) {
      const double x = value<Source>(batch, first + row, j) - origin;
      const double weighted = problem.row_weight(first + row) * x;
      product += residuals[row * outputs + k] * x, mean += weighted, square += weighted * x;
    }
    Real* own = sums + split * cells() + j;
    own[int64_t(k) * order] += product;
    if (k == 0) own[int64_t(outputs) * order] += mean, own[int64_t(outputs + 1) * order] += square;
  }

  // Writes the objective and the gap. A gap can only grow here.
  L1SEL_OUTLINED void write_certificate(const Batch& batch, int m) const {
    Lanes lanes = Lanes::block();
    const int stride = width + 1, size = outputs * stride, targets = order - stride;
    const Column* target = columns + stride;
    const double largest = lanes.max(targets, [&](int k) { return target[k].unit; });
    const double unit = largest > 0 ? largest : 1, pull = batch.pull[m];
    const double variance =
        lanes.sum(targets, [&](int k) { return target[k].unit * target[k].unit; });
    const auto head_row = [&](int k) {
      return HeadRow{batch, m, k, columns, targets ? target[k].centre : 0, unit};
    };
    const auto mean = [&](int which) {
      const double total = lanes.sum(int(slab), [&](int i) { return losses[which * slab + i]; });
      return total / double(problem.count) / (unit * unit);
    };
    lanes.groups(outputs, [&](auto& group, int k) {
      const int first = k * stride;
      head_row(k).fill_costs(group, cost + first);
      const double bias = head_row(k).load_anchor(group, cost + first, anchor + first);
      group.once([&] {
        anchor[first + width] = bias, cost[first + width] = problem.intercept ? 0 : kLocked;
      });
    });

    // Each of these two leaves its head in `point`. A weight where none may be makes it infinite.
    double ridge = 0;
    const auto objective_of = [&](bool exact) {
      const auto weights = [&](int k) {
        return exact ? unrounded(batch, m, k) : batch.weights(m, k);
      };
      const auto bias = [&](int k) {
        return exact ? weights(k)[batch.max_width] : returned_bias(batch, m, k);
      };
      lanes.groups(outputs, [&](auto& group, int k) {
        const double given = bias(k);
        const double own =
            head_row(k).load(group, weights(k), &given, 0, cost + k * stride, point + k * stride);
        group.once([&] { point[k * stride + width] = own; });
      });
      const double forbidden = lanes.max(size, [&](int i) {
        const int k = i / stride, j = i % stride;
        return cost[i] == kLocked && (j < width ? weights(k)[j] : bias(k)) != 0 ? HUGE_VAL : 0;
      });
      ridge = pull / 2 * lanes.sum(size, [&](int i) {
        return (point[i] - anchor[i]) * (point[i] - anchor[i]);
      });
      return mean(exact) + compute_penalty(lanes, size, cost, point) + ridge + forbidden;
    };
    const double objective = objective_of(false), rounding = objective - objective_of(true);

    lanes.each(size, [&](int i) {
      const int j = i % stride;
      const Real* own = sums + int64_t(i / stride) * order;
      const double gradient =
          j < width ? own[j] * columns[j].factor + own[width] * columns[j].offset : own[width];
      slope[i] = gradient / unit + pull * (point[i] - anchor[i]);
    });
    const double loss = mean(1), tail = mean(2);
    const double bound = compute_best_gap(lanes, size, cost, point, slope,
                                          {batch.softmax, loss, tail, pull, ridge, 0});
    const double floor = kObjectiveFloor * (largest > 0 ? variance / (unit * unit) : 1);
    const double gap = (rounding + min_of(bound, objective - rounding)) / (objective + floor);
    lanes.once([&] {
      Outcome& outcome = batch.outcomes[m];
      outcome.objective = objective * unit * unit, outcome.gap = max_of(outcome.gap, gap);
      batch.verified[m] = outcome.gap <= batch.tolerance[m];
    });
  }
};

}  // namespace l1sel::cuda
