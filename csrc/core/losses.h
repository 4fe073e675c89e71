// The loss of one row. V is a scalar, or a SIMD vector with one row in each lane; Math gives its
// exp and log1p. `output(k)` refers to the k-th output and is left holding the loss's derivative.
#pragma once

#include "core/common.h"

namespace l1sel {

template <class V> struct RowLoss {
  V loss;
  V tail;  // its mean is the argument of shrink_gap()
};

struct SoftmaxLoss {
  // Rows less likely than 1 / kMaxInverseLikelihood are bounded linearly in the certificate, others
  // by chi-square.
  static constexpr int kMaxInverseLikelihood = 1000;

  template <class V> struct Parts {
    V rest;    // the sum of exponentials less one, exact for a row that is confidently right
    V margin;  // how far the target's output lies below the largest
  };

  template <class Math, class V, class Output, class Target>
  static L1SEL_SHARED RowLoss<V> evaluate(int outputs, Output output, Target target) {
    const Parts<V> parts = exponentiate<Math>(outputs, output, target, largest<V>(outputs, output));
    normalise(outputs, output, target, parts);
    return row_loss<Math>(parts);
  }

  // The four stages of evaluate(), for a back end that runs each over several rows.
  template <class V, class Output> static L1SEL_SHARED V largest(int outputs, Output output) {
    V top = output(0);
    for (int k = 1; k < outputs; ++k) top = max_of<V>(top, output(k));
    return top;
  }

  template <class Math, class V, class Output, class Target>
  static L1SEL_SHARED Parts<V> exponentiate(int outputs, Output output, Target target, V top) {
    V rest{}, margin{};
    for (int k = 0; k < outputs; ++k) {
      const V below = output(k) - top, expected = target(k);
      const V surplus = Math::exp(below) - expected;
      output(k) = surplus;
      rest += surplus;
      margin -= expected * below;
    }
    return {rest, margin};
  }

  template <class V, class Output, class Target>
  static L1SEL_SHARED void normalise(int outputs, Output output, Target target, Parts<V> parts) {
    const V scale = 1 / (1 + parts.rest);
    for (int k = 0; k < outputs; ++k) output(k) = (output(k) - target(k) * parts.rest) * scale;
  }

  template <class Math, class V> static L1SEL_SHARED RowLoss<V> row_loss(Parts<V> parts) {
    const V loss = parts.margin + Math::log1p(parts.rest);
    return {loss, min_of<V>(loss, 1 / (Math::exp(-loss) * kMaxInverseLikelihood))};
  }

  // The same for targets that are probabilities, whose chi-square is no function of the loss.
  template <class Math, class V, class Output, class Target>
  static L1SEL_SHARED RowLoss<V> evaluate_soft(int outputs, Output output, Target target) {
    const V loss = evaluate<Math, V>(outputs, output, target).loss;
    V chi_square{};
    for (int k = 0; k < outputs; ++k)
      chi_square += output(k) * output(k) / max_of<V>(output(k) + target(k), V{} + 1e-30f);
    return {loss, min_of<V>(loss, chi_square / kMaxInverseLikelihood)};
  }

  // The diagonal of the Hessian. The floor keeps a step short on a row that is confidently wrong.
  template <class V> static L1SEL_SHARED V curvature(V derivative, V target) {
    const V probability = derivative + target, other = (1 - target) - derivative;
    return max_of<V>(probability * other, derivative * derivative / 20);
  }

  static L1SEL_SHARED double shrink_gap(double shrink, double loss, double tail) {
    return shrink * min_of(loss, tail * max_of(1.0, shrink * kMaxInverseLikelihood));
  }
};

struct SquaredLoss {
  template <class Math, class V, class Output, class Target>
  static L1SEL_SHARED RowLoss<V> evaluate(int outputs, Output output, Target target) {
    V loss{};
    for (int k = 0; k < outputs; ++k) {
      const V error = output(k) - target(k);
      output(k) = 2 * error;
      loss += error * error;
    }
    return {loss, loss};
  }

  template <class V> static L1SEL_SHARED V curvature(V, V) { return V{} + 2; }

  static L1SEL_SHARED double shrink_gap(double shrink, double loss, double) {
    return shrink * shrink * loss;
  }
};

}  // namespace l1sel
