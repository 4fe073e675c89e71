// Sums of a panel's columns, one for each output: the outputs of a head, or the rows' leverages.
#pragma once

#include "cpu/rows.h"

namespace l1sel::cpu::L1SEL_ISA {

// By a matrix product if the working sets are dense, and else from their own columns alone.
template <class Real> class Combination {
 public:
  // Output k has the first count(k) entries of its working set, and value(k, t) for entry t.
  template <class Count, class Value>
  Combination(const Rows<Real>& rows, Count count, Value value)
      : rows_(rows),
        dense_(rows.dense()),
        matrix_(dense_ ? rows.s.outputs : 0, rows.s.width),
        terms_(dense_ ? 0 : rows.s.progress->entries * sizeof(Term)),
        ends_(rows.s.outputs * sizeof(int)) {
    const ProximalState& s = rows.s;
    for (int k = 0, used = 0; k < s.outputs; ends_.as<int>()[k++] = used) {
      for (int t = s.sets[k].start, end = t + count(k); t < end; ++t) {
        const Term term{rows.offset[t], Real(value(k, t))};
        if (dense_)
          matrix_.at(k, term.offset / kPanel) = term.value;
        else if (term.value != 0)
          terms_.as<Term>()[used++] = term;
      }
    }
  }

  // Writes one panel of sums to `out`. With `Squared`, they are of the columns' squares.
  template <bool Squared> void apply(int64_t panel, Real* out) const {
    const Real* x = rows_.x.column(panel, 0);
    if (dense_) return matrix_.template multiply<Squared>(x, rows_.panel_after(panel), out);
    constexpr int kStrip = Rows<Real>::kStrip, kWidth = kLanes<Real>;
    const Term* terms = terms_.as<Term>();
    for (int first = 0; first < kPanel; first += kStrip * kWidth) {
      for (int k = 0, t = 0; k < rows_.s.outputs; ++k) {
        Vec<Real> sums[kStrip] = {};
        for (const int end = ends_.as<int>()[k]; t < end; ++t) {
#pragma GCC unroll 8
          for (int v = 0; v < kStrip; ++v) {
            const Vec<Real> value = load(x + terms[t].offset + first + v * kWidth);
            sums[v] += terms[t].value * (Squared ? value * value : value);
          }
        }
#pragma GCC unroll 8
        for (int v = 0; v < kStrip; ++v) store(out + k * kPanel + first + v * kWidth, sums[v]);
      }
    }
  }

 private:
  struct Term {
    int offset;
    Real value;
  };

  const Rows<Real>& rows_;
  bool dense_;
  Coefficients<Real> matrix_;
  Memory terms_, ends_;
};

}  // namespace l1sel::cpu::L1SEL_ISA
