// The solvers work on standardised columns. This maps penalties and weights there and back.
#pragma once

#include "core/batch.h"

namespace l1sel {

// An estimate of a column's location and scale. (x - shift) * gain can be summed in float32 without
// cancellation or overflow, and is exactly zero for a constant column.
struct ColumnEstimate {
  double shift, gain;
};

template <class Source>
L1SEL_SHARED ColumnEstimate estimate_column(const Problem& problem, const Source* column,
                                            int64_t stride) {
  const int samples = int(min_of<int64_t>(problem.count, 32));
  const int64_t step = problem.count / samples;
  const double first = column[problem.row(0) * stride];
  double total = 0, extent = 0, mass = problem.row_weight(0);
  for (int i = 1; i < samples; ++i) {
    const double offset = column[problem.row(i * step) * stride] - first;
    total += problem.row_weight(i * step) * offset, mass += problem.row_weight(i * step);
    extent = max_of(extent, fabs(offset));
  }
  const bool usable = extent > 1e-37 && extent < kLocked;
  return {double(Source(first + total / mass)), usable ? ldexp(1.0, -ilogb(extent)) : 1.0};
}

// Standardised, a column is (x - centre) * inverse, which is shifted * factor + offset.
struct Column {
  double centre, unit, inverse;  // unit and inverse are 0 for a column that carries nothing
  double factor, offset;
  double penalty;  // on the standardised weight, for each unit of the problem's penalty

  // The same column, measured in a unit that it shares with others.
  L1SEL_SHARED Column in_unit(double common) const {
    const double ratio = unit / common;
    return {centre, common, 1 / common, factor * ratio, offset * ratio, penalty * ratio};
  }
};

// `mean` and `square` are the first two moments of the shifted column.
L1SEL_SHARED Column standardise(ColumnEstimate estimate, double mean, double square, bool intercept,
                                double resolution) {
  const double spread = sqrt(max_of(square - mean * mean, 0.0)) / estimate.gain;
  const double level = estimate.shift + mean / estimate.gain;
  const double centre = intercept ? level : 0;
  const double unit = spread > resolution * fabs(level) ? spread : fabs(level - centre);
  const double inverse = unit > 0 ? 1 / unit : 0;
  return {centre,
          unit,
          inverse,
          inverse / estimate.gain,
          (estimate.shift - centre) * inverse,
          (resolution > 0 ? spread : 1) * inverse};
}

// One output of one problem, in the units of its target.
struct HeadRow {
  const Batch& batch;
  int m, k;
  const Column* columns;
  double target_centre, target_unit;

  // Fills the standardised penalties.
  template <class Lanes> L1SEL_LANES void fill_costs(Lanes& lanes, double* cost) const {
    lanes.each(int(batch.problems[m].width), [&](int j) {
      const bool free = columns[j].unit > 0 && batch.allows(m, k, j);
      cost[j] = free ? batch.penalty_on(m, j) * columns[j].penalty / target_unit : kLocked;
    });
  }

  // These two standardise a row into `point`, and return its bias.
  template <class Lanes>
  L1SEL_LANES double load_start(Lanes& lanes, bool warm, const double* cost, double* point) const {
    return load(lanes, warm ? batch.weight : nullptr, batch.bias, batch.head_row(m, k), cost,
                point);
  }
  template <class Lanes>
  L1SEL_LANES double load_anchor(Lanes& lanes, const double* cost, double* point) const {
    const int64_t row = batch.head_row(m % batch.anchors, k);
    return load(lanes, batch.anchor_weight, batch.anchor_bias, row, cost, point);
  }

  template <class Lanes>
  L1SEL_LANES double load(Lanes& lanes, const double* weights, const double* biases, int64_t row,
                          const double* cost, double* point) const {
    const int width = int(batch.problems[m].width);
    if (!weights) return lanes.each(width, [=](int j) { point[j] = 0; }), 0;
    const double* weight = weights + row * batch.max_width;
    lanes.each(width, [&](int j) {
      point[j] = cost[j] < kLocked ? weight[j] * columns[j].unit / target_unit : 0;
    });
    if (!batch.problems[m].intercept) return 0;
    const double shift = lanes.sum(width, [&](int j) { return weight[j] * columns[j].centre; });
    return (biases[row] + shift - target_centre) / target_unit;
  }

  template <class Lanes>
  L1SEL_LANES void store(Lanes& lanes, const double* point, double bias) const {
    const int width = int(batch.problems[m].width);
    const auto write = [&](double* weight, double* intercept, bool round) {
      lanes.each(width, [&](int j) {
        const double exact = point[j] * columns[j].inverse * target_unit;
        weight[j] = round ? double(float(exact)) : exact;
      });
      // Taken after the rounding, the bias makes up for it on off-centre features.
      const double shift = lanes.sum(width, [&](int j) { return weight[j] * columns[j].centre; });
      lanes.once([&] { *intercept = bias * target_unit + target_centre - shift; });
    };
    write(batch.weights(m, k), batch.bias + batch.head_row(m, k), !batch.doubles);
    if (!batch.unrounded) return;
    double* unrounded = batch.unrounded + batch.head_row(m, k) * (batch.max_width + 1);
    write(unrounded, unrounded + batch.max_width, false);
  }
};

}  // namespace l1sel
