// Reads the caller's row-major features, then targets, then a column of ones, as shifted columns.
#pragma once

#include "core/scaling.h"
#include "cuda/products.cuh"

namespace l1sel::cuda {

template <class Real> struct Input {
  Problem problem;
  bool doubles;
  const double* targets;
  int width, outputs;  // outputs is 0 for a softmax
  int count;           // of columns
  ColumnEstimate* estimates;

  L1SEL_DEVICE Input(const Batch& batch, int m, ColumnEstimate* memory)
      : problem(batch.problems[m]),
        doubles(batch.doubles),
        targets(batch.targets),
        width(int(problem.width)),
        outputs(batch.softmax ? 0 : batch.outputs),
        count(width + outputs + 1),
        estimates(memory) {}

  L1SEL_DEVICE void estimate(const Team& team) const {
    team.each(width + outputs, [&](int64_t j) {
      if (j >= width)
        estimates[j] = estimate_column(problem, targets + (j - width), outputs);
      else if (doubles)
        estimates[j] =
            estimate_column(problem, static_cast<const double*>(problem.x) + j, problem.stride);
      else
        estimates[j] =
            estimate_column(problem, static_cast<const float*>(problem.x) + j, problem.stride);
    });
  }

  // Column j of N adjacent quads, with zeros past the last row.
  template <int N> L1SEL_DEVICE void read(int j, int64_t row, Quad<Real> (&out)[N]) const {
    const int present = int(min_of<int64_t>(problem.count - row, 4 * N));
    if (j >= width + outputs || present <= 0) {
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) out[i / 4].row[i % 4] = i < present;
    } else if (j < width && !doubles) {
      read(static_cast<const float*>(problem.x) + j, problem.stride, j, row, present, out);
    } else {
      const double* column =
          j < width ? static_cast<const double*>(problem.x) + j : targets + (j - width);
      read(column, j < width ? problem.stride : outputs, j, row, present, out);
    }
  }

  // As both operands of products(), so each row is scaled by the root of its weight. Neighbouring
  // threads read neighbouring columns.
  L1SEL_DEVICE void stage(int first, int columns, int64_t row, char* to) const {
    const int features = clamp(width - first, 0, columns), all = clamp(count - first, 0, columns);
    // Four threads a row ask for what the next stage but one will read.
    const int64_t ahead = row + 8 * kStagedQuads<Real> + thread_index() / 4;
    const int size = doubles ? 8 : 4, column = thread_index() % 4 * 128 / size;
    if (!problem.rows && ahead < problem.count && column < features)
      prefetch(static_cast<const char*>(problem.x) +
               (ahead * problem.stride + first + column) * size);
    stage_some<kStagedQuads<Real> / 4>(first, 0, features, row, to);
    stage_some<1>(first, features, all - features, row, to);
  }

 private:
  template <int N>
  L1SEL_DEVICE void stage_some(int first, int begin, int columns, int64_t row, char* to) const {
    for (int item = thread_index(); item < columns * (kStagedQuads<Real> / N); item += kBlock) {
      const int column = begin + item % columns, quad = item / columns * N;
      Quad<Real> loaded[N];
      read(first + column, row + 4 * quad, loaded);
      if (problem.row_weights) {
#pragma unroll
        for (int i = 0; i < 4 * N; ++i) {
          const Real weight =
              Real(problem.row_weights[min_of(row + 4 * quad + i, problem.count - 1)]);
          loaded[i / 4].row[i % 4] *= Real(sqrt(weight));
        }
      }
#pragma unroll
      for (int n = 0; n < N; ++n) staged<Real>(to, column, quad + n) = loaded[n];
    }
  }

  // No load waits for a branch or for another row's, so that all are in flight together.
  template <int N, class Source>
  L1SEL_DEVICE void read(const Source* column, int64_t stride, int j, int64_t row, int present,
                         Quad<Real> (&out)[N]) const {
    using Wide = decltype(Source{} + Real{});
    Source raw[4 * N];
    if (problem.rows) {
#pragma unroll
      for (int i = 0; i < 4 * N; ++i)
        raw[i] = column[problem.rows[row + min_of(i, present - 1)] * stride];
    } else {
      column += row * stride;
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) raw[i] = column[min_of(i, present - 1) * stride];
    }
    const Wide shift = Wide(estimates[j].shift), gain = Wide(estimates[j].gain);
#pragma unroll
    for (int i = 0; i < 4 * N; ++i)
      out[i / 4].row[i % 4] = i < present ? Real((raw[i] - shift) * gain) : 0;
  }
};

}  // namespace l1sel::cuda
