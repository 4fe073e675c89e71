// Serves Request::kCurvature. May overwrite the rows' derivatives, which the next pass renews.
#pragma once

#include "core/hessian.h"
#include "cpu/combination.h"

namespace l1sel::cpu::L1SEL_ISA {

template <class Real> void fill_curvatures(const Rows<Real>& rows, int64_t panel) {
  using Output = RowOutput<Vec<Real>>;
  for (int k = 0; k < rows.s.outputs; ++k) {
    for (int row = 0; row < kPanel; row += kLanes<Real>) {
      Output at{load(rows.derivatives.column(panel, k) + row), rows.target(panel, row, k),
                rows.row_weight(panel, row)};
      if (rows.weighted) at = Output::from_weighted(at.derivative, at.target, at.weight);
      store(rows.curvatures.column(panel, k) + row, at.curvature(rows.softmax));
    }
  }
}

// Takes each entry's mean and variance, with rows weighted by their curvature.
template <class Real> void compute_weighted_moments(const Rows<Real>& rows) {
  using V = Vec<Real>;
  constexpr int kStrip = Rows<Real>::kStrip, kWidth = kLanes<Real>;
  const ProximalState& s = rows.s;
  const int entries = s.progress->entries;
  const Memory result((2 * entries + s.outputs) * sizeof(double));
  double* means = result.as<double>();
  rows.average(2 * entries + s.outputs, means, [&](int64_t panel, V* sums) {
    fill_curvatures(rows, panel);
    for (int first = 0; first < kPanel; first += kStrip * kWidth) {
      for (int k = 0; k < s.outputs; ++k) {
        V loaded[kStrip], mass{};
#pragma GCC unroll 8
        for (int v = 0; v < kStrip; ++v)
          mass += loaded[v] = load(rows.curvatures.column(panel, k) + first + v * kWidth);
        sums[2 * entries + k] += mass;
        for (int t = s.sets[k].start, end = t + s.sets[k].count; t < end; ++t) {
          const Real* column = rows.x.column(panel, 0) + rows.offset[t] + first;
          V sum = sums[2 * t], squares = sums[2 * t + 1];
#pragma GCC unroll 8
          for (int v = 0; v < kStrip; ++v) {
            const V value = load(column + v * kWidth), weighted = value * loaded[v];
            sum += weighted, squares += weighted * value;
          }
          sums[2 * t] = sum, sums[2 * t + 1] = squares;
        }
      }
    }
  });
  for (int k = 0; k < s.outputs; ++k) {
    s.set_mass(k, means[2 * entries + k]);
    for (int t = s.sets[k].start; t < s.sets[k].start + s.sets[k].count; ++t)
      s.set_moments(k, t, means[2 * t], means[2 * t + 1]);
  }
}

// The same by matrix products.
template <class Real> void compute_dense_weighted_moments(const Rows<Real>& rows) {
  const ProximalState& s = rows.s;
  const int64_t cells = int64_t(s.outputs) * s.width;
  const Memory result(2 * cells * sizeof(double));
  double* means = result.as<double>();
  rows.template average_products<2>(rows.curvatures, means,
                                    [&](int, int64_t panel) { fill_curvatures(rows, panel); });
  for (int k = 0; k < s.outputs; ++k) {
    s.set_mass(k, means[(k + 1) * s.width - 1]);
    for (int t = s.sets[k].start; t < s.sets[k].start + s.sets[k].count; ++t)
      s.set_moments(k, t, means[s.cell[t]], means[cells + s.cell[t]]);
  }
}

// Fills `joint_sample`; or, for blocks, scales each curvature by its row's weight in the sample.
template <class Real> void sample_rows(const Rows<Real>& rows) {
  using V = Vec<Real>;
  constexpr int kWidth = kLanes<Real>;
  const ProximalState& s = rows.s;
  const bool joint = s.progress->joint;
  Combination<Real> leverage(
      rows, [&](int k) { return s.sets[k].block; },
      [&](int k, int t) { return CurvatureSample::precision(s, k, t); });
  const Memory rate_memory(s.outputs * sizeof(Real));
  Real* rates = rate_memory.as<Real>();
  for (int k = 0; k < s.outputs; ++k)
    rates[k] = Real(CurvatureSample::rate(s.sets[k], rows.count, *s.progress));

  rows.team.run(rows.chunks.count, [&](int chunk) {
    const Memory buffer(Panels<Real>::bytes(1, s.outputs));
    const Panels<Real> leverages{buffer.as<Real>(), s.outputs};
    for (int64_t panel = rows.chunks.begin(chunk); panel < rows.chunks.end(chunk); ++panel) {
      leverage.template apply<true>(panel, leverages.data);
      Real lots[kPanel];
      for (int row = 0; row < kPanel; ++row)
        lots[row] = CurvatureSample::get_uniform_variate(panel * kPanel + row);
      for (int row = 0; row < kPanel; row += kWidth) {
        V joint_chance{};
        for (int k = 0; k < s.outputs; ++k) {
          Real* place = rows.curvatures.column(panel, k) + row;
          const V probability = CurvatureSample::probability(
              load(place), load(leverages.column(0, k) + row), rates[k]);
          joint_chance += probability;
          if (!joint)
            store(place, load(place) * CurvatureSample::weight(probability, load(lots + row)));
        }
        store(rows.joint_sample.column(panel, 0) + row,
              CurvatureSample::weight(joint_chance, load(lots + row)));
      }
      rows.team.checkpoint();
    }
  });
}

// Up to two panels of drawn rows.
template <class Real> struct Drawn {
  static constexpr int kMost = 2 * kPanel;
  int count = 0;
  int64_t row[kMost + kPanel];

  int panels() const { return int(ceil_div(count, kPanel)); }

  // Calls use() until it has seen every row whose weight in column k is positive.
  template <class Use>
  void each_batch(const Rows<Real>& rows, Panels<Real> weights, int k, Use use) {
    for (int64_t panel = 0; panel < rows.chunks.panels; ++panel) {
      for (int first = 0; first < kPanel; first += kLanes<Real>)
        for (unsigned bits = positive_lanes(load(weights.column(panel, k) + first)); bits;
             bits &= bits - 1)
          row[count++] = panel * kPanel + first + __builtin_ctz(bits);
      if (count < kMost) continue;
      const int left = count - kMost;
      count = kMost;
      use();
      memmove(row, row + kMost, (count = left) * sizeof(int64_t));
      rows.team.checkpoint();
    }
    if (count > 0) use();
  }

  // Column a of `to` becomes column source(a) of `from`, with zeros past the last row.
  template <class Source> void gather(Panels<Real> from, Panels<Real> to, Source source) const {
    for (int panel = 0; panel < panels(); ++panel) {
      const int filled = min_of(count - panel * kPanel, kPanel);
      const Real* starts[kPanel];
      for (int i = 0; i < filled; ++i) starts[i] = &from.at(row[panel * kPanel + i], 0);
      for (int a = 0; a < to.columns; ++a) {
        Real* column = to.column(panel, a);
        const int offset = source(a) * kPanel;
        for (int i = 0; i < filled; ++i) column[i] = starts[i][offset];
        for (int i = filled; i < kPanel; ++i) column[i] = 0;
      }
    }
  }

  // Column a of `to` becomes (column j of `from` - shift) * scale.
  void rescale(Panels<Real> from, int j, Real shift, const Real* scale, Panels<Real> to,
               int a) const {
    for (int panel = 0; panel < panels(); ++panel)
      for (int i = 0; i < kPanel; i += kLanes<Real>)
        store(to.column(panel, a) + i,
              (load(from.column(panel, j) + i) - shift) * load(scale + panel * kPanel + i));
  }
};

// The lower triangle of `out` becomes the mean over rows of column k of `weights` times z z', where
// z_a is the row's feature source(a) less shift(a), for a < size.
template <class Real, class Source, class Shift>
void sum_weighted_gram(const Rows<Real>& rows, Panels<Real> weights, int k, int size, Source source,
                       Shift shift, double* out, int stride) {
  memset(out, 0, sizeof(double) * stride * stride);
  const Memory buffer(Panels<Real>::bytes(2, size));
  const Panels<Real> sample{buffer.as<Real>(), size};
  Drawn<Real> sampled_rows;
  sampled_rows.each_batch(rows, weights, k, [&] {
    Real root[Drawn<Real>::kMost] = {};
    for (int i = 0; i < sampled_rows.count; ++i) root[i] = weights.at(sampled_rows.row[i], k);
    for (Real& weight : root) weight = Real(sqrt(weight / Real(rows.count)));
    sampled_rows.gather(rows.x, sample, source);
    for (int a = 0; a < size; ++a) sampled_rows.rescale(sample, a, Real(shift(a)), root, sample, a);
    constexpr int kBand = 120;
    const int bands = int(ceil_div(size, kBand));
    rows.team.run(bands, [&](int task) {
      const int first = (bands - 1 - task) * kBand;  // the longest first
      const Span band{first, min_of(first + kBand, size)};
      add_products(sample, band, sample, {0, band.end}, sampled_rows.panels(), true, out, stride);
    });
  });
}

template <class Real> void sum_block(const Rows<Real>& rows, int k) {
  const ProximalState& s = rows.s;
  const WorkingSet& set = s.sets[k];
  sum_weighted_gram(
      rows, rows.curvatures, k, set.block,
      [&](int a) { return rows.offset[set.start + a] / kPanel; },
      [&](int a) { return s.mean[set.start + a]; }, s.hessian(k), padded(set.block));
}

template <class Real> void sum_joint(const Rows<Real>& rows) {
  const ProximalState& s = rows.s;
  const int size = s.progress->entries;
  memset(s.hessians, 0, sizeof(double) * size * size);
  const Memory x_memory(Panels<Real>::bytes(2, s.width));
  const Memory own_memory(Panels<Real>::bytes(2, size)),
      shared_memory(Panels<Real>::bytes(2, size));
  const Panels<Real> x{x_memory.as<Real>(), s.width};
  const Panels<Real> own{own_memory.as<Real>(), size}, shared{shared_memory.as<Real>(), size};
  const auto span = [&](int k) { return Span{s.sets[k].start, s.sets[k].start + s.sets[k].count}; };
  Drawn<Real> sampled_rows;
  sampled_rows.each_batch(rows, rows.joint_sample, 0, [&] {
    sampled_rows.gather(rows.x, x, [](int j) { return j; });
    Real weight[Drawn<Real>::kMost];
    for (int i = 0; i < sampled_rows.count; ++i)
      weight[i] = Real(sqrt(rows.joint_sample.data[sampled_rows.row[i]] / Real(rows.count)));
    for (int k = 0; k < s.outputs; ++k) {
      Real root[Drawn<Real>::kMost] = {}, probability[Drawn<Real>::kMost] = {};
      Real derivative[Drawn<Real>::kMost], target[Drawn<Real>::kMost], mass[Drawn<Real>::kMost];
      for (int i = 0; i < sampled_rows.count; ++i) {
        const int64_t row = sampled_rows.row[i];
        derivative[i] = rows.derivatives.at(row, k), mass[i] = rows.row_weights.data[row];
        target[i] = rows.labelled ? Real(rows.y.data[row] == Real(k)) : rows.y.at(row, k);
      }
      for (int i = 0; i < sampled_rows.count; ++i) {
        const auto at = RowOutput<Real>::from_weighted(derivative[i], target[i], mass[i]);
        root[i] = weight[i] * at.own_factor(), probability[i] = weight[i] * at.shared_factor();
      }
      for (int t = span(k).begin; t < span(k).end; ++t) {
        sampled_rows.rescale(x, rows.offset[t] / kPanel, 0, root, own, t);
        sampled_rows.rescale(x, rows.offset[t] / kPanel, 0, probability, shared, t);
      }
    }
    rows.team.run(s.outputs, [&](int task) {
      const int a = s.outputs - 1 - task;  // the longest first
      add_products(own, span(a), own, span(a), sampled_rows.panels(), true, s.hessians, size);
      for (int b = 0; b < a; ++b)
        add_products(shared, span(a), shared, span(b), sampled_rows.panels(), false, s.hessians,
                     size);
    });
  });
  for (int k = 1; k < s.outputs; ++k)
    for (int64_t a = span(k).begin; a < span(k).end; ++a)
      for (int b = 0; b < span(k).begin; ++b) s.hessians[a * size + b] *= -1;
}

template <class Real> void serve_curvature(const Rows<Real>& rows) {
  rows.dense() ? compute_dense_weighted_moments(rows) : compute_weighted_moments(rows);
  sample_rows(rows);
  if (rows.s.progress->joint)
    sum_joint(rows);
  else
    rows.team.run(rows.s.outputs, [&](int k) { sum_block(rows, k); });
}

}  // namespace l1sel::cpu::L1SEL_ISA
