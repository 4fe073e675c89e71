// Matrix products on panels, in tiles that fill the vector registers.
#pragma once

#include "core/panels.h"
#include "cpu/simd.h"
#include "cpu/team.h"

namespace l1sel::cpu::L1SEL_ISA {

struct Span {
  int begin, end;
};

// One tile of add_products(): Height columns of a from i on, by Width columns of b from j on.
template <bool Squared, int Height, int Width, class Real>
L1SEL_SHARED void add_tile(Panels<Real> a, Span is, Panels<Real> b, Span js, int panels,
                           double* out, int64_t stride) {
  constexpr int kSums = Height * Width;
  const int64_t a_step = int64_t(a.columns) * kPanel, b_step = int64_t(b.columns) * kPanel;
  const Real *left[Height], *right[Width];
  for (int r = 0; r < Height; ++r) left[r] = a.column(0, min_of(is.begin + r, is.end - 1));
  for (int c = 0; c < Width; ++c) right[c] = b.column(0, min_of(js.begin + c, js.end - 1));
  // A tall tile reads b too few times to hide its latency, so it fetches one of the next columns.
  [[maybe_unused]] const Real* next =
      b.column(0, min_of(js.begin + Width + is.begin / Height % Width, js.end - 1));
  out += is.begin * stride + js.begin;
  for (int r = 0; r < Height; ++r) __builtin_prefetch(out + r * stride + Width - 1);
  Vec<Real> sums[(kSums + 3) / 4 * 4] = {};
  for (int panel = 0; panel < panels; ++panel) {
#pragma GCC unroll 4
    for (int row = 0; row < kPanel; row += kLanes<Real>) {
      // The shorter side stays in registers while the longer one is loaded.
      if constexpr (Height < Width) {
        Vec<Real> loaded[Height];
#pragma GCC unroll 5
        for (int r = 0; r < Height; ++r) loaded[r] = load(left[r] + panel * a_step + row);
#pragma GCC unroll 5
        for (int c = 0; c < Width; ++c) {
          Vec<Real> other = load(right[c] + panel * b_step + row);
          if (Squared) other *= other;
#pragma GCC unroll 5
          for (int r = 0; r < Height; ++r) sums[r * Width + c] += loaded[r] * other;
        }
      } else {
        __builtin_prefetch(next + panel * b_step + row);
        Vec<Real> loaded[Width];
#pragma GCC unroll 5
        for (int c = 0; c < Width; ++c) {
          loaded[c] = load(right[c] + panel * b_step + row);
          if (Squared) loaded[c] *= loaded[c];
        }
#pragma GCC unroll 5
        for (int r = 0; r < Height; ++r) {
          const Vec<Real> other = load(left[r] + panel * a_step + row);
#pragma GCC unroll 5
          for (int c = 0; c < Width; ++c) sums[r * Width + c] += loaded[c] * other;
        }
      }
    }
  }
  double tile[(kSums + 3) / 4 * 4];
#pragma GCC unroll 5
  for (int t = 0; t < kSums; t += 4)
    store(tile + t, totals(sums[t], sums[t + 1], sums[t + 2], sums[t + 3]));
#pragma GCC unroll 5
  for (int r = 0; r < Height; ++r) {
    if (is.begin + r >= is.end) break;
    double* to = out + r * stride;
    if (js.begin + Width <= js.end)
      store(to, load<double, Width>(to) + load<double, Width>(tile + r * Width));
    else
      for (int c = 0; js.begin + c < js.end; ++c) to[c] += tile[r * Width + c];
  }
}

template <bool Squared, int Height, int Width, class Real>
void add_tiles(Panels<Real> a, Span is, Panels<Real> b, Span js, int panels, bool lower,
               double* out, int64_t stride) {
  constexpr int kCached = 60;  // columns of a that stay in the second-level cache
  for (int block = is.begin; block < is.end; block += kCached) {
    const int end = min_of(block + kCached, is.end);
    for (int j = js.begin; j < (lower ? end : js.end); j += Width) {
      for (int i = block; i < end; i += Height)
        if (!lower || j < i + Height)
          add_tile<Squared, Height, Width>(a, {i, is.end}, b, {j, js.end}, panels, out, stride);
    }
  }
}

// out[i][j] += a_i . b_j over `panels` panels; with `Squared`, a_i . b_j^2. With `lower`, j > i is
// left undefined.
template <bool Squared = false, class Real>
void add_products(Panels<Real> a, Span is, Panels<Real> b, Span js, int panels, bool lower,
                  double* out, int64_t stride) {
  if constexpr (kRegisters == 32)
    add_tiles<Squared, 5, 4>(a, is, b, js, panels, lower, out, stride);
  else if ((is.end - is.begin) % 5 == 0 && !lower)  // the usual numbers of classes
    add_tiles<Squared, 5, 2>(a, is, b, js, panels, lower, out, stride);
  else
    add_tiles<Squared, 3, 4>(a, is, b, js, panels, lower, out, stride);
}

// A matrix of (outputs, width) coefficients, laid out to multiply a panel's columns.
template <class Real> class Coefficients {
 public:
  static constexpr int kHeight = 5;  // outputs in a tile; it divides the usual numbers of classes

  Coefficients(int outputs, int width)
      : outputs_(outputs), width_(width), memory_(size() * sizeof(Real)) {
    memset(memory_.as<Real>(), 0, size() * sizeof(Real));
  }

  Real& at(int k, int j) const {
    return memory_.as<Real>()[(int64_t(k / kHeight) * width_ + j) * kHeight + k % kHeight];
  }

  // Column k of `out` becomes the sum over j of at(k, j) x_j; with `Squared`, of at(k, j) x_j^2.
  // `next` is the panel that will be read after `x`, and is fetched meanwhile.
  template <bool Squared = false> void multiply(const Real* x, const Real* next, Real* out) const {
    constexpr int kCached = 64;  // columns of x that stay in the first-level cache
    for (int begin = 0; begin < width_; begin += kCached) {
      const int end = min_of(begin + kCached, width_);
      const Real* ahead = end < width_ ? x + int64_t(end) * kPanel : next;
      add_columns<Squared>(x, {begin, end}, ahead,
                           min_of(kCached, end < width_ ? width_ - end : width_), out);
    }
  }

 private:
  // Adds the terms of `columns` to `out`, or sets it if they are the first. Meanwhile it fetches
  // `next_count` columns from `next`.
  template <bool Squared>
  void add_columns(const Real* x, Span columns, const Real* next, int next_count, Real* out) const {
    constexpr int kVectors = kRegisters == 32 ? 4 : 2, kWidth = kLanes<Real>;
    constexpr int kLine = 64 / sizeof(Real);
    const Real* const end = next + next_count * kPanel;
    for (int tile = 0; tile < outputs_; tile += kHeight) {
      for (int first = 0; first < kPanel; first += kVectors * kWidth) {
        const Real* weight = &at(tile, columns.begin);
        Vec<Real> sums[kHeight][kVectors] = {};
#pragma GCC unroll 2
        for (int j = columns.begin; j < columns.end; ++j, weight += kHeight) {
          if (next < end) __builtin_prefetch(next, 0, 2), next += kLine;
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            Vec<Real> value = load(x + int64_t(j) * kPanel + first + v * kWidth);
            if (Squared) value *= value;
#pragma GCC unroll 5
            for (int k = 0; k < kHeight; ++k) sums[k][v] += weight[k] * value;
          }
        }
#pragma GCC unroll 5
        for (int k = 0; k < kHeight; ++k) {
          if (tile + k >= outputs_) break;
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            Real* to = out + int64_t(tile + k) * kPanel + first + v * kWidth;
            store(to, columns.begin ? load(to) + sums[k][v] : sums[k][v]);
          }
        }
      }
    }
  }

  size_t size() const { return ceil_div(outputs_, kHeight) * kHeight * width_; }

  int outputs_, width_;
  Memory memory_;
};

}  // namespace l1sel::cpu::L1SEL_ISA
