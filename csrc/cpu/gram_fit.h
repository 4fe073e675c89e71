// Sums the Gram matrix in one pass over the rows, and solves the Lasso on it.
#pragma once

#include "core/lasso.h"
#include "cpu/lanes.h"
#include "cpu/panels.h"
#include "cpu/products.h"

namespace l1sel::cpu::L1SEL_ISA {

// A product of two columns then carries each row's weight once.
template <class Real>
void scale_by_root_weights(const Problem& problem, int64_t panel, Panels<Real> packed) {
  Real root[kPanel];
  pack_row_weights(problem, panel, root);
  for (Real& weight : root) weight = Real(sqrt(weight));
  for (int j = 0; j < packed.columns; ++j)
    for (int row = 0; row < kPanel; row += kLanes<Real>)
      store(packed.column(0, j) + row, load(packed.column(0, j) + row) * load(root + row));
}

template <class Source, class Real>
void sum_gram(Team& team, const Batch& batch, const Problem& problem, const GramLasso& lasso) {
  const int order = lasso.order, width = lasso.width;
  const Table<Source> x{problem, static_cast<const Source*>(problem.x), problem.stride, width};
  const Table<double> y{problem, batch.targets, batch.outputs, batch.outputs};
  x.estimate(lasso.estimates);
  y.estimate(lasso.estimates + width);

  const int strip = order <= 40 ? 2 : 4;  // panels summed in Real at a time
  const int64_t area = int64_t(order) * order;
  // A chunk's own matrix must cost little beside its rows.
  const Chunks chunks(ceil_div(problem.count, kPanel), max_of(8, order / 32), 32);
  const Memory partials((chunks.count - 1) * area * sizeof(double));
  team.run(chunks.count, [&](int chunk) {
    double* gram = chunk ? partials.as<double>() + (chunk - 1) * area : lasso.gram;
    memset(gram, 0, area * sizeof(double));
    const Memory buffer(Panels<Real>::bytes(strip, order));
    const Panels<Real> packed{buffer.as<Real>(), order};
    for (int64_t first = chunks.begin(chunk); first < chunks.end(chunk); first += strip) {
      const int panels = int(min_of<int64_t>(strip, chunks.end(chunk) - first));
      for (int i = 0; i < panels; ++i) {
        x.pack(first + i, lasso.estimates, packed.column(i, 0));
        y.pack(first + i, lasso.estimates + width, packed.column(i, width));
        pack_ones(problem, first + i, packed.column(i, order - 1));
        if (problem.row_weights) scale_by_root_weights(problem, first + i, packed.from(i));
      }
      add_products(packed, {0, order}, packed, {0, order}, panels, true, gram, order);
      team.checkpoint();
    }
  });
  for (int chunk = 1; chunk < chunks.count; ++chunk) {
    const double* partial = partials.as<double>() + (chunk - 1) * area;
    for (int64_t a = 0; a < order; ++a)
      for (int64_t b = 0; b <= a; ++b) lasso.gram[a * order + b] += partial[a * order + b];
  }
}

template <class Source, class Real> void fit_by_gram(Team& team, const Batch& batch, int m) {
  const Problem& problem = batch.problems[m];
  const int groups = min_of(batch.outputs, 8);
  Arena measure{nullptr};
  GramLasso(measure, int(problem.width), batch.outputs, groups);
  const Memory memory(measure.used);
  Arena arena{memory.as<char>()};
  const GramLasso lasso(arena, int(problem.width), batch.outputs, groups);

  sum_gram<Source, Real>(team, batch, problem, lasso);
  Lanes lanes{team};
  if (!lasso.prepare(lanes, batch, m)) {
    batch.outcomes[m] = make_non_finite_outcome();
    return;
  }
  const double rounding = estimate_gram_rounding<Real>(problem);
  team.run(groups, [&](int group) {
    Lanes own{team};
    for (int k = group; k < batch.outputs; k += groups)
      lasso.solve(own, batch, m, k, group, rounding);
  });
  batch.outcomes[m] = lasso.outcome(lanes);
}

}  // namespace l1sel::cpu::L1SEL_ISA
