// Serves Request::kPass and Request::kFullGradient.
#pragma once

#include "cpu/combination.h"

namespace l1sel::cpu::L1SEL_ISA {

// Turns the outputs of one panel into derivatives, and adds to the sums of loss and tail.
template <class Real> void add_losses(const Rows<Real>& rows, int64_t panel, Vec<Real>* sums) {
  using V = Vec<Real>;
  using Math = VectorMath<Real>;
  constexpr int kWidth = kLanes<Real>;
  const int outputs = rows.s.outputs;
  const int end = int(min_of<int64_t>(kPanel, rows.count - panel * kPanel));
  Real* const out = rows.derivatives.column(panel, 0);
  const Real *const y = rows.y.column(panel, 0), *const weights = rows.row_weights.column(panel, 0);
  const auto output = [=](int row) {
    return [=](int k) -> V& { return *reinterpret_cast<V*>(out + k * kPanel + row); };
  };
  const auto target = [=](int row) { return [=](int k) { return load(y + k * kPanel + row); }; };
  V loss{}, tail{};
  const auto add = [&](int row, RowLoss<V> value) {
    loss += value.loss * load(weights + row), tail += value.tail * load(weights + row);
  };
  if (rows.labelled) {
    // In short loops, the processor overlaps the long chains of neighbouring rows.
    V top[kPanel / kWidth];
    SoftmaxLoss::Parts<V> parts[kPanel / kWidth];
    for (int row = 0; row < end; row += kWidth)
      top[row / kWidth] = SoftmaxLoss::largest<V>(outputs, output(row));
    const auto one_hot = [&](int row) {
      return [&, labels = load(y + row)](int k) { return rows.one_hot(labels, k); };
    };
    for (int row = 0; row < end; row += kWidth)
      parts[row / kWidth] =
          SoftmaxLoss::exponentiate<Math>(outputs, output(row), one_hot(row), top[row / kWidth]);
    for (int row = 0; row < end; row += kWidth)
      SoftmaxLoss::normalise(outputs, output(row), one_hot(row), parts[row / kWidth]);
    for (int row = 0; row < end; row += kWidth)
      add(row, SoftmaxLoss::row_loss<Math>(parts[row / kWidth]));
  } else {
    for (int row = 0; row < end; row += kWidth)
      add(row, rows.softmax ? SoftmaxLoss::evaluate_soft<Math, V>(outputs, output(row), target(row))
                            : SquaredLoss::evaluate<Math, V>(outputs, output(row), target(row)));
  }
  for (int k = 0; rows.weighted && k < outputs; ++k)
    for (int row = 0; row < end; row += kWidth) output(row)(k) *= load(weights + row);
  sums[0] += loss, sums[1] += tail;
}

// Two matrix products, which leave the full gradient.
template <class Real> void run_dense_pass(const Rows<Real>& rows, const Combination<Real>& head) {
  const ProximalState& s = rows.s;
  double sums[Rows<Real>::kMaxChunks][2] = {};
  rows.template average_products<1>(rows.derivatives, s.gradient, [&](int chunk, int64_t panel) {
    head.template apply<false>(panel, rows.derivatives.column(panel, 0));
    Vec<Real> losses[2] = {};
    add_losses(rows, panel, losses);
    for (int which = 0; which < 2; ++which) sums[chunk][which] += total(losses[which]);
  });
  s.sums[0] = s.sums[1] = 0;
  for (const auto& chunk : sums)
    for (int which = 0; which < 2; ++which) s.sums[which] += chunk[which] / double(rows.count);
}

// Reads only the columns that each output uses, so masks and sparse heads cost less.
template <class Real> void run_sparse_pass(const Rows<Real>& rows, const Combination<Real>& head) {
  using V = Vec<Real>;
  constexpr int kStrip = Rows<Real>::kStrip, kWidth = kLanes<Real>;
  const ProximalState& s = rows.s;
  const int entries = s.progress->entries, outputs = s.outputs;

  // Padding rows are zero in every column, so they add nothing.
  const auto backward = [&](const Real* x, const Real* derivatives, V* sums) {
    for (int k = 0; k < outputs; ++k) {
      V loaded[kStrip];
#pragma GCC unroll 8
      for (int v = 0; v < kStrip; ++v) loaded[v] = load(derivatives + k * kPanel + v * kWidth);
      for (int t = s.sets[k].start, end = t + s.sets[k].count; t < end; ++t) {
        const Real* column = x + rows.offset[t];
        V halves[2] = {sums[t], {}};
#pragma GCC unroll 8
        for (int v = 0; v < kStrip; ++v) halves[v % 2] += loaded[v] * load(column + v * kWidth);
        sums[t] = halves[0] + halves[1];
      }
    }
  };

  const Memory result((entries + 2) * sizeof(double));
  double* means = result.as<double>();
  rows.average(entries + 2, means, [&](int64_t panel, V* sums) {
    head.template apply<false>(panel, rows.derivatives.column(panel, 0));
    add_losses(rows, panel, sums + entries);
    for (int first = 0; first < kPanel; first += kStrip * kWidth)
      backward(rows.x.column(panel, 0) + first, rows.derivatives.column(panel, 0) + first, sums);
  });
  for (int t = 0; t < entries; ++t)
    if (s.cell[t] >= 0) s.gradient[s.cell[t]] = means[t];
  s.sums[0] = means[entries], s.sums[1] = means[entries + 1];
}

template <class Real> void serve_pass(const Rows<Real>& rows) {
  const ProximalState& s = rows.s;
  const Combination<Real> head(
      rows, [&](int k) { return s.sets[k].count; },
      [&](int, int t) { return s.weights[s.cell[t]]; });
  rows.dense() ? run_dense_pass(rows, head) : run_sparse_pass(rows, head);
}

template <class Real> void serve_full_gradient(const Rows<Real>& rows) {
  if (!rows.dense())
    rows.template average_products<1>(rows.derivatives, rows.s.gradient, [](int, int64_t) {});
}

}  // namespace l1sel::cpu::L1SEL_ISA
