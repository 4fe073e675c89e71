// One problem's rows, standardised and in panels, as the proximal solver's requests read them.
#pragma once

#include "core/hessian.h"
#include "core/proximal.h"
#include "cuda/input.cuh"

namespace l1sel::cuda {

template <class Real>
L1SEL_DEVICE Quad<Real>& quad_at(const Panels<Real>& panels, int j, int64_t row) {
  return reinterpret_cast<Quad<Real>&>(panels.at(row, j));
}

template <class Real> L1SEL_DEVICE Quad<Real> power(Quad<Real> quad, bool squared) {
  for (int i = 0; i < 4; ++i) quad.row[i] *= squared ? quad.row[i] : 1;
  return quad;
}

template <class Real> struct Rows {
  static constexpr int kOutputTile = 12;  // outputs that a thread holds in registers

  bool softmax, labelled;
  int outputs, width, output_stride;
  int64_t count, stored;     // rows, without and with the padding of the last panel
  Panels<Real> x;            // its last column is 1 for a row and 0 for padding
  Panels<Real> y;            // the class, or the targets
  Panels<Real> row_weights;  // 0 for padding
  Panels<Real> derivatives;  // of each row's weighted loss by each output, at the last pass
  Panels<Real> sample;       // each row's weight in each output's Hessian
  Panels<Real> gathered;     // for a joint Hessian: the drawn rows' x, then two factors an output
  Real* coefficients;        // (width, output_stride), for combine_columns
  double* moments;           // (outputs, width, 2), and scratch
  int* sampled_rows;         // (outputs, stored): the rows of each sample

  L1SEL_SHARED Rows(Arena& arena, const ProximalState& s, const Batch& batch,
                    const Problem& problem, int lists)
      : softmax(batch.softmax),
        labelled(batch.labels != nullptr),
        outputs(s.outputs),
        width(s.width),
        output_stride(int(ceil_div(outputs, kOutputTile)) * kOutputTile),
        count(problem.count),
        stored(ceil_div(count, kPanel) * kPanel) {
    x = {arena.take<Real>(stored * width), width};
    y = {arena.take<Real>(stored * (labelled ? 1 : outputs)), labelled ? 1 : outputs};
    row_weights = {arena.take<Real>(stored), 1};
    derivatives = {arena.take<Real>(stored * outputs), outputs};
    sample = {arena.take<Real>(stored * outputs), outputs};
    gathered = {arena.take<Real>(s.max_joint ? stored * (width + 2 * outputs) : 0),
                width + 2 * outputs};
    coefficients = arena.take<Real>(int64_t(width) * output_stride);
    moments = arena.take<double>(int64_t(2) * width * outputs + 2 * outputs);
    sampled_rows = arena.take<int>(stored * min_of(lists, outputs));
  }

  L1SEL_DEVICE Real target(int64_t row, int k) const {
    return labelled ? Real(y.data[row] == Real(k)) : y.at(row, k);
  }

  L1SEL_DEVICE RowOutput<Real> output(int64_t row, int k) const {
    return RowOutput<Real>::from_weighted(derivatives.at(row, k), target(row, k),
                                          row_weights.data[row]);
  }

  // finish(first output, row, sums) for each tile of outputs and each four rows, with the sums over
  // j of coefficients[j][output] times x_j; with `Squared`, times x_j^2.
  template <bool Squared, class Finish>
  L1SEL_DEVICE void combine_columns(const Team& team, Finish finish) const {
    const int64_t quads = stored / 4;
    team.each(quads * (output_stride / kOutputTile), [&](int64_t item) {
      const int first = int(item / quads) * kOutputTile;
      const int64_t row = item % quads * 4;
      const Quad<Real>* column = &quad_at(x, 0, row);
      Real sums[4][kOutputTile] = {};
      const auto add = [&](int j, const Quad<Real>& value) {
#pragma unroll
        for (int k = 0; k < kOutputTile; k += 4) {
          const auto by = *reinterpret_cast<const Quad<Real>*>(
              coefficients + int64_t(j) * output_stride + first + k);
#pragma unroll
          for (int n = 0; n < 16; ++n) sums[n % 4][k + n / 4] += by.row[n / 4] * value.row[n % 4];
        }
      };
      constexpr int kInFlight = 32 / sizeof(Real);
      for (int base = 0; base < width; base += kInFlight) {
        Quad<Real> loaded[kInFlight];
#pragma unroll
        for (int n = 0; n < kInFlight; ++n)
          loaded[n] = column[int64_t(min_of(base + n, width - 1)) * (kPanel / 4)];
#pragma unroll
        for (int n = 0; n < kInFlight; ++n) {
          if (base + n >= width) break;
          add(base + n, power(loaded[n], Squared));
        }
      }
      finish(first, row, sums);
    });
  }

  // Fills the panels, `columns` and `class_frequencies`. False if the features are not finite.
  L1SEL_DEVICE bool read(const Team& team, const ProximalState& s, const Batch& batch,
                         int m) const {
    const Input<Real> input(batch, m, s.estimates);
    const int features = input.width, all = features + input.outputs;
    input.estimate(team);
    const auto get_quad = [&](int j, int64_t row) -> Quad<Real>& {
      return j < features || j == all ? quad_at(x, min_of(j, features), row)
                                      : quad_at(y, j - features, row);
    };
    constexpr int kQuads = 4;
    team.each(stored / (4 * kQuads) * (all + 1), [&](int64_t item) {
      const int j = int(item % (all + 1));
      const int64_t row = item / (all + 1) * 4 * kQuads;
      Quad<Real> loaded[kQuads];
      input.read(j, row, loaded);
      for (int n = 0; n < kQuads; ++n) get_quad(j, row + 4 * n) = loaded[n];
    });
    team.each(stored, [&](int64_t row) {
      row_weights.data[row] = row < count ? Real(input.problem.row_weight(row)) : 0;
    });
    const Stored<Real> weights{row_weights, 1};
    const auto powers = columns<Real>(
        2 * all, [&](int j, int64_t row) { return power(get_quad(j / 2, row), j % 2); });
    products<Real>(team, weights, powers, false, count,
                   [&](int, int j, double sum) { moments[j] = sum / double(count); });
    Lanes lanes = Lanes::block();
    if (!(lanes.sum(all, [&](int j) { return moments[2 * j + 1]; }) < kLocked)) return false;
    team.each(all, [&](int64_t j) {
      s.columns[j + (j >= features)] =
          standardise(s.estimates[j], moments[2 * j], moments[2 * j + 1], input.problem.intercept,
                      j < features ? batch.resolution : 0);
    });

    const double unit = softmax ? 1 : get_common_target_unit(lanes, s);
    team.each(stored / kPanel * all * (kPanel / 4 / kQuads), [&](int64_t item) {
      constexpr int kThreads = kPanel / 4 / kQuads;  // of one column of a panel
      const int j = int(item / kThreads % all);
      const int64_t row = item / kThreads / all * kPanel + item % kThreads * 4;
      const Column column = j < features ? s.columns[j] : s.columns[j + 1].in_unit(unit);
      const Real factor = Real(column.factor), offset = Real(column.offset);
      Quad<Real> loaded[kQuads];
      for (int n = 0; n < kQuads; ++n) loaded[n] = get_quad(j, row + 4 * kThreads * n);
      for (int n = 0; n < kQuads; ++n) {
        const int64_t first = row + 4 * kThreads * n;
        for (int i = 0; i < 4; ++i)
          loaded[n].row[i] = first + i < count ? loaded[n].row[i] * factor + offset : 0;
        get_quad(j, first) = loaded[n];
      }
    });
    if (!softmax) return true;
    team.each(stored * y.columns, [&](int64_t item) {
      const int64_t row = item / y.columns, at = input.problem.row(min_of(row, count - 1));
      const int k = int(item % y.columns);
      y.at(row, k) = labelled ? Real(batch.labels[at]) : Real(batch.targets[at * outputs + k]);
    });
    const auto probabilities = columns<Real>(outputs, [&](int k, int64_t row) {
      Quad<Real> quad;
      for (int i = 0; i < 4; ++i) quad.row[i] = target(row + i, k);
      return quad;
    });
    products<Real>(team, weights, probabilities, false, count,
                   [&](int, int k, double sum) { s.class_frequencies[k] = sum / double(count); });
    return true;
  }
};

}  // namespace l1sel::cuda
