// The host's Lanes (core/common.h): one thread, with loops that the compiler vectorises.
#pragma once

#include "cpu/simd.h"
#include "cpu/team.h"

namespace l1sel::cpu::L1SEL_ISA {

struct Lanes {
  static constexpr int kSerialCost = 1;

  Team& team;
  bool share_groups = false;  // whether a group is worth handing to another thread
  unsigned ticks = 0;

  template <class Body> L1SEL_SHARED void each(int n, Body body) const {
#pragma omp simd
    for (int i = 0; i < n; ++i) body(i);
  }

  template <class Body> L1SEL_SHARED void once(Body body) const { body(); }

  template <class Term> L1SEL_SHARED double sum(int n, Term term) const {
    return reduce(n, term, [](auto a, auto b) { return a + b; });
  }

  template <class Term> L1SEL_SHARED double max(int n, Term term) const {
    return reduce(n, term, [](auto a, auto b) { return max_of(b, a); });
  }

  template <class Test> L1SEL_SHARED int find(int from, int n, Test test) const {
    while (from < n && !test(from)) ++from;
    return from;
  }

  template <class Keep, class Put> int compact(int n, Keep keep, Put put) const {
    int kept = 0;
    for (int i = 0; i < n; ++i)
      if (keep(i)) put(kept++, i);
    return kept;
  }

  template <int N> void multiply(const Matrix& matrix, const double* const* v, double* out) const {
    for (int r = 0; r < matrix.rows; r += 4) {
      const double* rows[4];
      for (int i = 0; i < 4; ++i) rows[i] = matrix.row(min_of(r + i, matrix.rows - 1));
      Vec<double> sums[N][4] = {};
      for (int j = 0; j < matrix.columns; j += kLanes<double>)
        for (int n = 0; n < N; ++n)
          for (int i = 0; i < 4; ++i) sums[n][i] += load(rows[i] + j) * load(v[n] + j);
      for (int n = 0; n < N; ++n)  // `out` is padded
        store(out + n * matrix.stride + r, totals(sums[n][0], sums[n][1], sums[n][2], sums[n][3]));
    }
  }

  template <int N> void combine(const Matrix& matrix, const double* by, double* out) const {
    const int columns = matrix.columns, stride = matrix.stride;
    for (int r = 0; r < matrix.rows; r += 4) {
      const double* rows[4];
      double c[N][4];
      for (int i = 0; i < 4; ++i) {
        rows[i] = matrix.row(min_of(r + i, matrix.rows - 1));
        for (int n = 0; n < N; ++n) c[n][i] = r + i < matrix.rows ? by[n * stride + r + i] : 0;
      }
      if (N == 1 && c[0][0] == 0 && c[0][1] == 0 && c[0][2] == 0 && c[0][3] == 0) continue;
      for (int j = 0; j < columns; j += kLanes<double>) {
        const Vec<double> loaded[4] = {load(rows[0] + j), load(rows[1] + j), load(rows[2] + j),
                                       load(rows[3] + j)};
        for (int n = 0; n < N; ++n) {
          Vec<double> sum = load(out + n * stride + j);
          for (int i = 0; i < 4; ++i) sum += c[n][i] * loaded[i];
          store(out + n * stride + j, sum);
        }
      }
    }
  }

  void subtract_outer(const Matrix& matrix, double* data, const double* by, const double* v) const {
    for (int r = 0; r < matrix.rows; ++r) {
      double* row = data + int64_t(r) * matrix.stride;
      each(matrix.columns, [=, c = by[r]](int j) { row[j] -= c * v[j]; });
    }
  }

  template <class Body> void groups(int n, Body body) {
    if (!share_groups) {
      for (int i = 0; i < n; ++i) body(*this, i);
      return;
    }
    const int tasks = min_of(n, 32);
    team.run(tasks, [&](int task) {
      Lanes own{team};
      for (int i = task; i < n; i += tasks) body(own, i);
    });
  }

  void checkpoint() {
    if (++ticks % 64 == 0) team.checkpoint();
  }

 private:
  // One partial result a lane, since the compiler may not reorder a floating-point sum by itself.
  template <class Term, class Join> static L1SEL_SHARED double reduce(int n, Term term, Join join) {
    constexpr int kWidth = kLanes<double>;
    Vec<double> partial{};
    int i = 0;
    for (; i + kWidth <= n; i += kWidth) {
      double terms[kWidth];
#pragma omp simd
      for (int lane = 0; lane < kWidth; ++lane) terms[lane] = term(i + lane);
      partial = join(partial, load(terms));
    }
    if constexpr (kWidth > 4) partial = join(partial, shuffle<Rotate<4>>(partial, partial));
    if constexpr (kWidth > 2) partial = join(partial, shuffle<Rotate<2>>(partial, partial));
    double result = join(partial[0], partial[1]);
    for (; i < n; ++i) result = join(result, double(term(i)));
    return result;
  }
};

}  // namespace l1sel::cpu::L1SEL_ISA
