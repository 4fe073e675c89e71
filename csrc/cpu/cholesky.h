// A blocked Cholesky factorisation, whose bulk is add_products().
#pragma once

#include "cpu/products.h"

namespace l1sel::cpu::L1SEL_ISA {

template <class Real> class Cholesky {
 public:
  // Overwrites the lower triangle of `matrix` (size, size). A coordinate that depends on earlier
  // ones is left out, and is 0 in every solution.
  Cholesky(Team& team, double* matrix, int size)
      : size_(size),
        panels_(int(ceil_div(size, kPanel))),
        memory_(Panels<Real>::bytes(panels_, size + 1)),
        factor_{memory_.as<Real>(), size + 1} {
    memset(factor_.data, 0, Panels<Real>::bytes(panels_, size + 1));
    const Memory diagonal(size * sizeof(double));
    for (int64_t i = 0; i < size; ++i) {
      diagonal.as<double>()[i] = matrix[i * size + i];
      for (int j = 0; j <= i; ++j) matrix[i * size + j] *= -1;  // since products can only be added
    }
    for (int panel = 0; panel < panels_; ++panel) {
      const Span block = get_block(panel);
      const auto eliminate = [&](Span rows) {
        add_products(factor_, rows, factor_, block, panel, rows.begin == block.begin, matrix, size);
        for (int j = block.begin; j < block.end; ++j) {
          for (int i = max_of(j, rows.begin); i < rows.end; ++i) {
            const double entry = -matrix[int64_t(i) * size + j] -
                                 dot(factor_.column(panel, i), factor_.column(panel, j));
            if (i > j)
              factor_.at(j, i) = Real(entry * inverse_pivot(j));
            else if (entry > kMinPivot * diagonal.as<double>()[j])
              inverse_pivot(j) = Real(1 / sqrt(entry));
          }
        }
      };
      eliminate(block);
      team.run(panels_ - panel - 1, [&](int task) { eliminate(get_block(panel + 1 + task)); });
      team.checkpoint();
    }
  }

  // Replaces `vector` (size) by the matrix's inverse times it.
  void solve(double* vector) const {
    const Memory buffer(Panels<Real>::bytes(panels_, 1));
    Real* partial = buffer.as<Real>();
    memset(partial, 0, Panels<Real>::bytes(panels_, 1));
    for (int i = 0; i < size_; ++i) {
      for (int panel = 0; panel <= i / kPanel; ++panel)
        vector[i] -= dot(factor_.column(panel, i), partial + panel * kPanel);
      partial[i] = Real(vector[i] * inverse_pivot(i));
    }
    for (int i = size_ - 1; i >= 0; --i) {
      const Real value = partial[i] * inverse_pivot(i);
      vector[i] = value;
      for (int first = 0; first < i; first += kLanes<Real>)
        store(partial + first, load(partial + first) - value * load(&factor_.at(first, i)));
    }
  }

 private:
  // Relative to the diagonal. Rounding in float32 swamps a smaller one.
  static constexpr double kMinPivot = 1e-5;

  static L1SEL_SHARED Real dot(const Real* a, const Real* b) {
    Vec<Real> sum{};
    for (int i = 0; i < kPanel; i += kLanes<Real>) sum += load(a + i) * load(b + i);
    return total(sum);
  }

  Span get_block(int panel) const { return {panel * kPanel, min_of((panel + 1) * kPanel, size_)}; }
  Real& inverse_pivot(int j) const { return factor_.at(j, size_); }

  int size_, panels_;
  Memory memory_;
  Panels<Real> factor_;  // column i is row i of the factor without its pivot; then inverse pivots
};

}  // namespace l1sel::cpu::L1SEL_ISA
