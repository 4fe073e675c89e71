// Serves Request::kCurvature.
#pragma once

#include "cuda/rows.cuh"

namespace l1sel::cuda {

// Puts the curvatures in `sample`, and takes each entry's mean and variance under them.
template <class Real>
L1SEL_OUTLINED void compute_weighted_moments(const Team team, const ProximalState& s,
                                             const Rows<Real> rows) {
  const int width = rows.width;
  team.each(rows.stored / 4 * rows.outputs, [&](int64_t item) {
    const int k = int(item / (kPanel / 4) % rows.outputs);
    const int64_t row = item / (kPanel / 4) / rows.outputs * kPanel + item % (kPanel / 4) * 4;
    Quad<Real> quad;
    for (int i = 0; i < 4; ++i)
      quad.row[i] = row + i < rows.count ? rows.output(row + i, k).curvature(rows.softmax) : 0;
    quad_at(rows.sample, k, row) = quad;
  });
  const auto powers = columns<Real>(
      2 * width, [&](int j, int64_t row) { return power(quad_at(rows.x, j / 2, row), j % 2); });
  products<Real>(team, Stored<Real>{rows.sample, rows.outputs}, powers, false, rows.count,
                 [&](int k, int j, double sum) {
                   rows.moments[int64_t(2) * k * width + j] = sum / double(rows.count);
                 });
  const auto moments = [&](int k) { return rows.moments + int64_t(2) * k * width; };
  team.each(rows.outputs, [&](int64_t k) { s.set_mass(int(k), moments(int(k))[2 * width - 2]); });
  team.each(s.progress->entries, [&](int64_t t) {
    const int k = s.cell[t] / width, j = s.cell[t] % width;
    if (s.cell[t] >= 0) s.set_moments(k, int(t), moments(k)[2 * j], moments(k)[2 * j + 1]);
  });
}

// Fills `sample`: for blocks with each row's weighted curvature; if joint, column 0 with its
// weight.
template <class Real>
L1SEL_OUTLINED void sample_rows(const Team team, const ProximalState& s, const Rows<Real> rows) {
  constexpr int kTile = Rows<Real>::kOutputTile;
  const int width = rows.width, stride = rows.output_stride;
  const bool joint = s.progress->joint;

  team.each(int64_t(width) * stride, [&](int64_t i) { rows.coefficients[i] = 0; });
  team.each(rows.outputs, [&](int64_t k) {
    const WorkingSet set = s.sets[k];
    for (int t = set.start; t < set.start + set.block; ++t)
      rows.coefficients[int64_t(s.cell[t] % width) * stride + k] =
          Real(CurvatureSample::precision(s, int(k), t));
    rows.moments[k] = CurvatureSample::rate(set, rows.count, *s.progress);
  });
  rows.template combine_columns<true>(team, [&](int first, int64_t row, Real(&leverage)[4][kTile]) {
#pragma unroll
    for (int n = 0; n < kTile; ++n) {
      const int k = first + n;
      if (k >= rows.outputs) break;
      const Real rate = Real(rows.moments[k]);
      Quad<Real> quad = quad_at(rows.sample, k, row);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Real curvature = quad.row[i];
        const Real probability = CurvatureSample::probability(curvature, leverage[i][n], rate);
        quad.row[i] =
            joint ? probability
                  : curvature * CurvatureSample::weight<Real>(
                                    probability, CurvatureSample::get_uniform_variate(row + i));
      }
      quad_at(rows.sample, k, row) = quad;
    }
  });
  if (!joint) return;
  team.each(rows.count, [&](int64_t row) {
    Real probability = 0;
    for (int k = 0; k < rows.outputs; ++k) probability += rows.sample.at(row, k);
    rows.sample.at(row, 0) =
        CurvatureSample::weight<Real>(probability, CurvatureSample::get_uniform_variate(row));
  });
}

// Lists the rows that column k of `sample` has drawn, and leaves there the root of their weight.
template <class Real> L1SEL_DEVICE int list_sampled_rows(const Rows<Real>& rows, int k, int* list) {
  const Lanes lanes = Lanes::block();
  const int length = lanes.compact(
      int(rows.count), [&](int row) { return rows.sample.at(row, k) > 0; },
      [&](int slot, int row) { list[slot] = row; });
  lanes.each(length, [&](int slot) {
    Real& weight = rows.sample.at(list[slot], k);
    weight = Real(sqrt(weight / Real(rows.count)));
  });
  return length;
}

template <class Real>
L1SEL_OUTLINED void sum_blocks(const Team team, const ProximalState& s, const Rows<Real> rows) {
  for (int k = team.rank; k < rows.outputs; k += team.size) {
    const int block = s.sets[k].block, *cell = s.cell + s.sets[k].start;
    const double* mean = s.mean + s.sets[k].start;
    if (block == 0) continue;
    int* list = rows.sampled_rows + team.rank * rows.stored;
    const int length = list_sampled_rows(rows, k, list);
    const auto centred = columns<Real>(block, [&](int a, int64_t first) {
      Quad<Real> quad;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = list[min_of(int(first) + i, length - 1)];
        const Real value = rows.x.at(row, cell[a] - k * rows.width) - Real(mean[a]);
        quad.row[i] = value * rows.sample.at(row, k) * Real(first + i < length);
      }
      return quad;
    });
    products<Real>(team.single(), centred, centred, true, length,
                   [&](int a, int b, double sum) { s.hessian(k)[a * padded(block) + b] = sum; });
  }
  team.sync();
}

template <class Real>
L1SEL_OUTLINED void sum_joint(const Team team, const ProximalState& s, const Rows<Real> rows) {
  const int size = s.progress->entries, width = rows.width, outputs = rows.outputs;
  if (team.is_leader()) {
    const int length = list_sampled_rows(rows, 0, rows.sampled_rows);
    if (thread_index() == 0) rows.moments[0] = length;
  }
  team.sync();
  const int length = int(rows.moments[0]), stored = int(ceil_div(length, kPanel)) * kPanel;
  team.each(int64_t(stored) * (width + outputs), [&](int64_t item) {
    const int slot = int(item % stored), j = int(item / stored), k = j - width;
    const int row = rows.sampled_rows[min_of(slot, length - 1)];
    if (j < width) {
      rows.gathered.at(slot, j) = slot < length ? rows.x.at(row, j) * rows.sample.at(row, 0) : 0;
    } else {
      rows.gathered.at(slot, j) = rows.output(row, k).shared_factor();
      rows.gathered.at(slot, j + outputs) = rows.output(row, k).own_factor();
    }
  });

  // First all pairs of entries, and then each output's own block over them.
  for (int own = -1; own < outputs; ++own) {
    const int start = own < 0 ? 0 : s.sets[own].start, count = own < 0 ? size : s.sets[own].count;
    if (count == 0 || (own >= 0 && own % team.size != team.rank)) continue;
    const int *cells = s.cell + start, factors = own < 0 ? width : width + outputs;
    const auto weighted = columns<Real>(count, [&](int a, int64_t slot) {
      const int cell = max_of(cells[a], 0), k = cell / width;
      Quad<Real> quad = quad_at(rows.gathered, cell - k * width, slot);
      const Quad<Real> factor = quad_at(rows.gathered, factors + k, slot);
      for (int i = 0; i < 4; ++i) quad.row[i] *= factor.row[i] * Real(cells[a] >= 0);
      return quad;
    });
    products<Real>(own < 0 ? team : team.single(), weighted, weighted, true, length,
                   [&](int a, int b, double sum) {
                     s.hessians[int64_t(start + a) * size + start + b] = own < 0 ? -sum : sum;
                   });
  }
  team.sync();
}

template <class Real>
L1SEL_DEVICE void serve_curvature(const Team& team, const ProximalState& s,
                                  const Rows<Real>& rows) {
  compute_weighted_moments(team, s, rows);
  sample_rows(team, s, rows);
  if (s.progress->joint)
    sum_joint(team, s, rows);
  else
    sum_blocks(team, s, rows);
}

}  // namespace l1sel::cuda
