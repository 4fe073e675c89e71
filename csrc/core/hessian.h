// The maths of Request::kCurvature. A back end adds only the sums over rows.
#pragma once

#include "core/losses.h"
#include "core/proximal_state.h"

namespace l1sel {

// One output of one row at the last pass. V is a scalar, or a SIMD vector of rows.
template <class V> struct RowOutput {
  V derivative;  // of the loss, before the row's weight
  V target, weight;

  // Back ends keep derivatives times the row's weight, which is how the gradient needs them.
  static L1SEL_SHARED RowOutput from_weighted(V derivative, V target, V weight) {
    return {derivative / max_of<V>(weight, V{} + 1e-30f), target, weight};
  }

  L1SEL_SHARED V curvature(bool softmax) const {
    return weight * (softmax ? SoftmaxLoss::curvature(derivative, target)
                             : SquaredLoss::curvature(derivative, target));
  }

  // In a softmax's joint Hessian, a row adds own_factor()^2 x x' to an output's own block, and
  // subtracts x x' times both outputs' shared_factor() from the block between them.
  L1SEL_SHARED V own_factor() const { return V(sqrt(curvature(true))); }
  L1SEL_SHARED V shared_factor() const { return V(sqrt(weight)) * (derivative + target); }
};

// A Hessian is summed over a sample of rows, drawn in proportion to curvature times leverage: a
// uniform sample misses rarely active units, and the fit then converges slowly.
struct CurvatureSample {
  // A row's leverage for an output is the sum over its block's columns of precision x^2.
  static L1SEL_SHARED double precision(const ProximalState& s, int k, int t) {
    return min_of(1 / (s.diagonal[t] / s.sets[k].mass + s.mean[t] * s.mean[t]), 1e16);
  }

  // What curvature times leverage adds to a row's probability of being drawn.
  static L1SEL_SHARED double rate(const WorkingSet& set, int64_t rows, const Progress& p) {
    // Rows drawn for each weight. A joint Hessian needs fewer, since outputs share their rows.
    const double sample_size = p.oversampling * (p.joint ? 4 : 8) * (set.block + 8);
    return sample_size / (max_of(set.mass, 1e-20) * double(rows) * max_of(set.block, 1));
  }

  template <class V, class Real>
  static L1SEL_SHARED V probability(V curvature, V leverage, Real rate) {
    return curvature * (leverage + 1) * rate;
  }

  // Evenly spread over (0, 1), and the same in every run.
  static L1SEL_SHARED float get_uniform_variate(int64_t row) {
    return (float(uint32_t(row * 2654435769u) >> 9) + 0.5f) / float(1 << 23);
  }

  // How many rows this one stands for; 0 if it is not drawn.
  template <class V> static L1SEL_SHARED V weight(V probability, V get_uniform_variate) {
    return probability > get_uniform_variate ? max_of<V>(V{} + 1, 1 / probability) : V{};
  }
};

}  // namespace l1sel
