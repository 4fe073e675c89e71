// Copies rows into panels, where a vector holds one column of adjacent rows.
#pragma once

#include "core/panels.h"
#include "core/scaling.h"
#include "cpu/simd.h"

namespace l1sel::cpu::L1SEL_ISA {

// Columns [first, width) of one panel's rows, in N x N tiles and then in smaller ones.
template <int N, class Source, class Real>
void pack_tiles(const Source* const* rows, int first, int width, const ColumnEstimate* estimates,
                Real* panel) {
  using Wide = decltype(Source{} + Real{});
  for (; first + N <= width; first += N) {
    Wide shift[N], gain[N];
    for (int j = 0; j < N; ++j)
      shift[j] = Wide(estimates[first + j].shift), gain[j] = Wide(estimates[first + j].gain);
    for (int i = 0; i < kPanel; i += N) {
      Vec<Real, N> tile[N];
#pragma GCC unroll 16
      for (int r = 0; r < N; ++r) {
        const auto raw =
            __builtin_convertvector((load<Source, N>(rows[i + r] + first)), Vec<Wide, N>);
        tile[r] = __builtin_convertvector((raw - load<Wide, N>(shift)) * (load<Wide, N>(gain)),
                                          Vec<Real, N>);
      }
      if constexpr (N > 1) transpose(tile);
#pragma GCC unroll 16
      for (int j = 0; j < N; ++j) store(panel + int64_t(first + j) * kPanel + i, tile[j]);
    }
  }
  if constexpr (N > 1) pack_tiles<N / 2>(rows, first, width, estimates, panel);
}

// A matrix of the caller's, read through a problem's choice of rows.
template <class Source> struct Table {
  const Problem& problem;
  const Source* data;
  int64_t stride;
  int width;

  void estimate(ColumnEstimate* estimates) const {
    for (int j = 0; j < width; ++j) estimates[j] = estimate_column(problem, data + j, stride);
  }

  // Writes shifted columns, with zeros past the last row.
  template <class Real> void pack(int64_t panel, const ColumnEstimate* estimates, Real* out) const {
    const int filled = rows_in(problem, panel);
    const Source* rows[kPanel];
    for (int i = 0; i < kPanel; ++i)
      rows[i] = data + problem.row(panel * kPanel + min_of(i, filled - 1)) * stride;
    pack_tiles<kLanes<decltype(Source{} + Real{})>>(rows, 0, width, estimates, out);
    if (filled == kPanel) return;
    for (int j = 0; j < width; ++j)
      memset(out + int64_t(j) * kPanel + filled, 0, (kPanel - filled) * sizeof(Real));
  }

  static int rows_in(const Problem& problem, int64_t panel) {
    return int(min_of<int64_t>(kPanel, problem.count - panel * kPanel));
  }
};

template <class Real> void pack_ones(const Problem& problem, int64_t panel, Real* out) {
  const int filled = Table<Real>::rows_in(problem, panel);
  for (int i = 0; i < kPanel; ++i) out[i] = i < filled;
}

// Zeros past the last row.
template <class Real> void pack_row_weights(const Problem& problem, int64_t panel, Real* out) {
  const int filled = Table<Real>::rows_in(problem, panel);
  for (int i = 0; i < kPanel; ++i)
    out[i] = i < filled ? Real(problem.row_weight(panel * kPanel + i)) : 0;
}

// Rows are summed in chunks that depend on the problem alone, so that every number of threads
// gives the same bits.
struct Chunks {
  int64_t panels;
  int count;

  Chunks(int64_t all, int64_t min_panels, int64_t max_chunks) : panels(all), count(1) {
    while (2 * count <= min_of(max_chunks, all / min_panels)) count *= 2;
  }
  int64_t begin(int chunk) const { return panels * chunk / count; }
  int64_t end(int chunk) const { return begin(chunk + 1); }
};

}  // namespace l1sel::cpu::L1SEL_ISA
