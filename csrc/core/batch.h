// What a back end is asked to solve. All memory belongs to the caller.
#pragma once

#include "core/common.h"

namespace l1sel {

// One row of the int64 table that solvers/batch.py fills.
struct Problem {
  const void* x;   // rows of adjacent features
  int64_t stride;  // elements from one row to the next
  int64_t width;
  const int64_t* rows;  // the rows to fit, or null for the first `count`
  int64_t count;
  int64_t intercept;
  const double* row_weights;  // (count), positive and with a mean of 1; or null for equal weights

  L1SEL_SHARED double row_weight(int64_t i) const { return row_weights ? row_weights[i] : 1; }
  L1SEL_SHARED int64_t row(int64_t i) const { return rows ? rows[i] : i; }
};

struct Outcome {
  double objective;  // NaN if the features are not finite
  double gap;        // a bound on (objective - optimum) / objective
  double iterations;
};

L1SEL_SHARED Outcome make_non_finite_outcome() { return {NAN, NAN, 0}; }

struct Batch {
  const Problem* problems;
  int size, outputs, max_width;
  bool doubles;           // whether x is float64 rather than float32
  bool softmax;           // or else the squared loss
  const int64_t* labels;  // (n), or null
  const double* targets;  // (n, outputs) without labels: real values, or a softmax's probabilities
  const double* penalty;  // (size)
  const double* factors;  // (size, max_width), or null: multiplies each feature's penalty
  // (size): adds pull / 2 times the squared distance from the anchor, over the standardised bias
  // and free weights.
  const double* pull;
  // As weight and bias, for problem m at m % anchors. If null, it is zero once standardised.
  const double *anchor_weight, *anchor_bias;
  int anchors;
  const uint8_t* mask;  // (size, outputs, max_width), or null
  // If positive, the penalty is on standardised features, and a feature that varies by less than
  // this fraction of its mean is constant.
  double resolution;
  const double* tolerance;  // (size)
  int max_iterations;
  bool warm;       // whether weight and bias hold a start
  double* weight;  // (size, outputs, max_width)
  double* bias;    // (size, outputs)
  // (size, outputs, max_width + 1), or null: the weights before rounding, and last their bias.
  double* unrounded;
  Outcome* outcomes;
  uint8_t* verified;  // (size), or null: whether the device's check has confirmed the certificate

  L1SEL_SHARED int64_t head_row(int m, int k) const { return int64_t(m) * outputs + k; }
  L1SEL_SHARED double* weights(int m, int k) const { return weight + head_row(m, k) * max_width; }
  L1SEL_SHARED double penalty_on(int m, int j) const {
    return penalty[m] * (factors ? factors[int64_t(m) * max_width + j] : 1);
  }
  L1SEL_SHARED bool allows(int m, int k, int j) const {
    return !mask || mask[head_row(m, k) * max_width + j];
  }
};

}  // namespace l1sel
