// Which solver a problem gets, and in which precision. float32 is twice as fast and nearly always
// enough; float64 finishes what it cannot certify.
#pragma once

#include "core/batch.h"

namespace l1sel {

// Past this width a Gram matrix would dwarf the features, and working sets take over.
L1SEL_SHARED bool uses_gram_matrix(const Batch& batch, const Problem& problem) {
  return !batch.softmax && problem.width <= max_of<int64_t>(256, 2 * problem.count);
}

// float32 rounding makes a nearly singular Lasso indefinite, unless a pull lifts it.
L1SEL_SHARED bool is_float32_sufficient(const Batch& batch, int m) {
  const Problem& problem = batch.problems[m];
  return batch.softmax || problem.count >= 2 * problem.width || batch.pull[m] > 2e-5;
}

// One run of a solver on problem m. A back end makes the float32 attempt and then the float64 one,
// each if it is needed. Outcomes start with an infinite gap and no iterations.
struct Attempt {
  Batch batch;  // with the iterations that are left, and `warm` if the weights are a good start
  double earlier_iterations;

  static L1SEL_SHARED bool is_needed(const Batch& batch, int m, bool precise) {
    const Outcome& outcome = batch.outcomes[m];
    if (!precise) return is_float32_sufficient(batch, m);
    return !(outcome.gap <= batch.tolerance[m]) && outcome.iterations < batch.max_iterations;
  }

  static L1SEL_SHARED Attempt of(Batch batch, int m, bool precise) {
    const Outcome before = batch.outcomes[m];
    batch.max_iterations -= int(before.iterations);
    // A softmax fit only ever descends, but float32 may have made a Lasso diverge.
    if (precise && is_float32_sufficient(batch, m))
      batch.warm = batch.softmax ? before.objective < kLocked : before.gap < 0.1;
    return {batch, before.iterations};
  }

  L1SEL_SHARED void finish(int m) const { batch.outcomes[m].iterations += earlier_iterations; }
};

}  // namespace l1sel
