// Serves Request::kCorrectedGap: a certificate that falls with the square of the gradient's error.
//
// Shrinking the residual into the penalties costs a gap that is linear in that error. This instead
// adds c_i x_i . d_k to row i's probability of class k, with d solved for so that the gradient
// becomes a subgradient of the penalty. The gap is computed from the corrected probabilities, so an
// inexact d makes it larger, never invalid.
#pragma once

#include "cpu/cholesky.h"
#include "cpu/curvature.h"

namespace l1sel::cpu::L1SEL_ISA {

// The probabilities of the last pass, times the rows' weights.
template <class Real> Vec<Real> get_mass(const Rows<Real>& rows, int64_t panel, int row, int k) {
  const Vec<Real> target = rows.target(panel, row, k) * rows.row_weight(panel, row);
  return max_of(load(rows.derivatives.column(panel, k) + row) + target, splat(Real(1e-30)));
}

// Fills c: the harmonic sum of a row's probabilities, so that none turns negative. It is 0 outside
// the rows in which it is largest.
template <class Real> void choose_corrected_rows(const Rows<Real>& rows, Panels<Real> c) {
  rows.each_panel([&](int64_t panel) {
    for (int row = 0; row < kPanel; row += kLanes<Real>) {
      Vec<Real> sum{};
      for (int k = 0; k < rows.s.outputs; ++k) sum += 1 / get_mass(rows, panel, row, k);
      store(c.column(panel, 0) + row, rows.present(panel, row) / sum);
    }
  });
  const int64_t size = rows.chunks.panels * kPanel;
  Real threshold = Real(1e-12), too_high = 1;
  for (int halving = 0; halving < 10; ++halving) {
    const Real middle = Real(sqrt(threshold * too_high));
    int64_t count = 0;
    for (int64_t i = 0; i < size; ++i) count += c.data[i] >= middle;
    (count >= get_corrected_row_count(rows.s.width) ? threshold : too_high) = middle;
  }
  for (int64_t i = 0; i < size; ++i) c.data[i] = c.data[i] >= threshold ? c.data[i] : 0;
}

// Returns the chi-square divergence of the correction `changes`, or kLocked if a probability turns
// negative. First it turns x_i . d_k into c_i x_i . d_k, with a sum of 0 over the classes.
template <class Real>
double finish_changes(const Rows<Real>& rows, int64_t panel, Panels<Real> c, Panels<Real> changes) {
  const int outputs = rows.s.outputs;
  Vec<Real> divergence{}, deficit{};
  for (int row = 0; row < kPanel; row += kLanes<Real>) {
    Vec<Real> mean{};
    for (int k = 0; k < outputs; ++k) mean += load(changes.column(panel, k) + row) / Real(outputs);
    for (int k = 0; k < outputs; ++k) {
      Real* address = changes.column(panel, k) + row;
      const Vec<Real> change = (load(address) - mean) * load(c.column(panel, 0) + row);
      const Vec<Real> ratio = change / get_mass(rows, panel, row, k);
      store(address, change);
      divergence += change * ratio, deficit = max_of(deficit, -1 - ratio);
    }
  }
  return total(deficit) == 0 ? total(divergence) : kLocked;
}

template <class Real> void serve_corrected_gap(const Rows<Real>& rows) {
  const ProximalState& s = rows.s;
  const int width = s.width, cells = s.outputs * width;
  const Memory c_memory(Panels<Real>::bytes(rows.chunks.panels, 1));
  const Panels<Real> c{c_memory.as<Real>(), 1};
  choose_corrected_rows(rows, c);

  const Memory gram(sizeof(double) * width * width);
  sum_weighted_gram(
      rows, c, 0, width, [](int j) { return j; }, [](int) { return 0.0; }, gram.as<double>(),
      width);
  const Cholesky<Real> cholesky(rows.team, gram.as<double>(), width);
  rows.team.run(s.outputs, [&](int k) { cholesky.solve(s.work + k * width); });
  const Coefficients<Real> d(s.outputs, width);
  for (int i = 0; i < cells; ++i) d.at(i / width, i % width) = Real(s.work[i]);

  const Memory change_memory(Panels<Real>::bytes(rows.chunks.panels, s.outputs));
  const Panels<Real> changes{change_memory.as<Real>(), s.outputs};
  double divergences[Rows<Real>::kMaxChunks] = {};
  rows.template average_products<1>(changes, s.work, [&](int chunk, int64_t panel) {
    d.multiply(rows.x.column(panel, 0), rows.panel_after(panel), changes.column(panel, 0));
    divergences[chunk] += finish_changes(rows, panel, c, changes) / double(rows.count);
  });
  s.sums[0] = 0;
  for (const double divergence : divergences) s.sums[0] += divergence;
}

}  // namespace l1sel::cpu::L1SEL_ISA
