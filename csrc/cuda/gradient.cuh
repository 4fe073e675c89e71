// Serves Request::kPass. The gradient is dense, so it answers Request::kFullGradient as well.
#pragma once

#include "cuda/rows.cuh"

namespace l1sel::cuda {

struct ScalarMath {
  static L1SEL_SHARED float exp(float x) { return exp2f(x * 1.44269504f); }  // one instruction
  static L1SEL_SHARED double exp(double x) { return ::exp(x); }
  static L1SEL_SHARED float log1p(float x) { return log1pf(x); }
  static L1SEL_SHARED double log1p(double x) { return ::log1p(x); }
};

// One thread's sums of losses.
template <class Real> struct LossSums {
  double loss = 0, tail = 0;

  template <class Output>
  L1SEL_DEVICE void add(const Rows<Real>& rows, int64_t row, Real label, int count, Output output) {
    const auto one_hot = [=](int k) { return Real(label == Real(k)); };
    const auto targets = [&](int k) { return k < rows.outputs ? rows.y.at(row, k) : 0; };
    const RowLoss<Real> value =
        rows.labelled  ? SoftmaxLoss::evaluate<ScalarMath, Real>(count, output, one_hot)
        : rows.softmax ? SoftmaxLoss::evaluate_soft<ScalarMath, Real>(count, output, targets)
                       : SquaredLoss::evaluate<ScalarMath, Real>(count, output, targets);
    const Real weight = rows.row_weights.data[row];
    loss += value.loss * weight, tail += value.tail * weight;
    for (int k = 0; k < count; ++k) output(k) *= weight;
  }

  L1SEL_DEVICE void emit_sums(const Team& team, double* sums, int64_t rows) const {
    const Lanes lanes = Lanes::block();
    for (int which = 0; which < 2; ++which) {
      const double total = lanes.sum(kBlock, [&](int) { return which ? tail : loss; });
      if (thread_index() == 0) team.partials[2 * team.rank + which] = total;
    }
    team.sync();
    for (int which = 0; team.is_leader() && which < 2; ++which) {
      const double total =
          lanes.sum(team.size, [&](int block) { return team.partials[2 * block + which]; });
      if (thread_index() == 0) sums[which] = total / double(rows);
    }
    team.sync();
  }
};

// The outputs that fill up the last tile get a bias that rules them out of the softmax.
template <class Real>
L1SEL_DEVICE Real coefficient(const ProximalState& s, const Rows<Real>& rows, int j, int k) {
  if (k < rows.outputs) return Real(s.weights[k * rows.width + j]);
  return rows.softmax && j == rows.width - 1 ? Real(-1e30) : 0;
}

// For a head of any size: one pass for the outputs, and another for the gradient.
template <class Real>
L1SEL_OUTLINED void run_unfused_pass(const Team team, const ProximalState& s,
                                     const Rows<Real> rows) {
  constexpr int kTile = Rows<Real>::kOutputTile;
  const int outputs = rows.outputs;
  team.each(int64_t(rows.width) * rows.output_stride, [&](int64_t item) {
    rows.coefficients[item] =
        coefficient(s, rows, int(item / rows.output_stride), int(item % rows.output_stride));
  });

  LossSums<Real> losses;
  rows.template combine_columns<false>(team, [&](int first, int64_t row, Real(&sums)[4][kTile]) {
#pragma unroll
    for (int k = 0; k < kTile; ++k)
      if (first + k < outputs)
        quad_at(rows.derivatives, first + k,
                row) = {{sums[0][k], sums[1][k], sums[2][k], sums[3][k]}};
  });
  team.each(rows.count, [&](int64_t row) {
    Real* first = &rows.derivatives.at(row, 0);
    losses.add(rows, row, rows.y.data[row], outputs,
               [=](int k) -> Real& { return first[int64_t(k) * kPanel]; });
  });
  losses.emit_sums(team, s.sums, rows.count);

  // Padding rows are zero in every column of x, so they add nothing.
  products<Real>(team, Stored<Real>{rows.derivatives, outputs}, Stored<Real>{rows.x, rows.width},
                 false, rows.count, [&](int k, int j, double sum) {
                   s.gradient[k * rows.width + j] = sum / double(rows.count);
                 });
}

// A small head's outputs, losses and gradient all come from the same rows in shared memory, while
// the next rows are on their way.
template <class Real> struct SmallHead {
  static constexpr int kTile = Rows<Real>::kOutputTile, kRows = 4 * kStagedQuads<Real>;
  int columns;  // of x, rounded up to whole cells

  L1SEL_DEVICE explicit SmallHead(int width) : columns((width + 3) & ~3) {}
  L1SEL_DEVICE int side_bytes() const { return columns * kStagedStride; }

  L1SEL_DEVICE bool holds(int outputs) const {
    const size_t bytes = 2 * side_bytes() + kTile * (kStagedStride + columns * sizeof(Real));
    return outputs <= kTile && bytes <= sizeof(Stage) && kTile * columns <= 16 * kBlock;
  }
};

template <class Real>
L1SEL_OUTLINED void run_fused_pass(const Team team, const ProximalState& s,
                                   const Rows<Real>& rows) {
  constexpr int kTile = SmallHead<Real>::kTile, kRows = SmallHead<Real>::kRows;
  const int width = rows.width, outputs = rows.outputs;
  const SmallHead<Real> head(width);
  char* const sides = block_shared<Stage>().columns;
  char* const logits = sides + 2 * head.side_bytes();
  Real* const weights = reinterpret_cast<Real*>(logits + kTile * kStagedStride);
  const auto value = [](char* side, int column, int row) -> Real& {
    return reinterpret_cast<Real*>(side + column * kStagedStride)[row];
  };
  const Tile tile{0, 0, kTile / 4, head.columns / 4, false};
  const Stored<Real> x{rows.x, width};
  const int stages = int(ceil_div(rows.count, kRows));
  const int begin = int(int64_t(stages) * team.rank / team.size),
            end = int(int64_t(stages) * (team.rank + 1) / team.size);

  sync_block();
  if (begin < end) x.stage(0, width, int64_t(begin) * kRows, sides + begin % 2 * head.side_bytes());
  for (int item = thread_index(); item < width * kTile; item += kBlock)
    weights[item] = coefficient(s, rows, item / kTile, item % kTile);

  LossSums<Real> losses;
  CellSums<Real> sums(tile);
  for (int stage = begin; stage < end; ++stage) {
    char* const side = sides + stage % 2 * head.side_bytes();
    const int64_t first = int64_t(stage) * kRows;
    const Real own_label =
        rows.y.data[first + thread_index() % kRows];  // early, to hide its latency
    finish_copies();
    sync_block();
    if (stage + 1 < end)
      x.stage(0, width, first + kRows, sides + (stage + 1) % 2 * head.side_bytes());
    for (int item = thread_index(); item < kRows * kTile / 4; item += kBlock) {
      const int row = item % kRows, k = item / kRows * 4;
      Real z[4] = {};
#pragma unroll 8
      for (int j = 0; j < width; ++j) {
        const Quad<Real> by = *reinterpret_cast<const Quad<Real>*>(weights + j * kTile + k);
        for (int i = 0; i < 4; ++i) z[i] += by.row[i] * value(side, j, row);
      }
      for (int i = 0; i < 4; ++i) value(logits, k + i, row) = z[i];
    }
    sync_block();
    for (int row = thread_index(); row < kRows; row += kBlock) {
      Real z[kTile], *kept = &rows.derivatives.at(first + row, 0);
#pragma unroll
      for (int k = 0; k < kTile; ++k) z[k] = value(logits, k, row);
      const Real label = kRows <= kBlock ? own_label : rows.y.data[first + row];
      losses.add(rows, first + row, label, kTile, [&](int k) -> Real& { return z[k]; });
#pragma unroll
      for (int k = 0; k < kTile; ++k) {
        value(logits, k, row) = z[k];
        if (k < outputs) kept[k * kPanel] = z[k];
      }
    }
    sync_block();
    sums.add(logits, side);
  }
  losses.emit_sums(team, s.sums, rows.count);
  sums.finish();

  const auto emit = [&](int k, int j, double sum) {
    s.gradient[k * width + j] = sum / double(rows.count);
  };
  emit_or_store_partials(team, tile, team.rank, team.size, outputs, width, false, emit);
  team.sync();
  if (team.size > 1)
    gather(team, 1, team.size, [&](int) { return tile; }, outputs, width, false, emit);
}

template <class Real>
L1SEL_DEVICE void serve_pass(const Team& team, const ProximalState& s, const Rows<Real>& rows) {
  if (SmallHead<Real>(rows.width).holds(rows.outputs))
    run_fused_pass(team, s, rows);
  else
    run_unfused_pass(team, s, rows);
}

}  // namespace l1sel::cuda
