// Tensors cross as addresses, so that the modules link no libtorch and serve every torch version.
#pragma once

#include <pybind11/pybind11.h>

#include "core/batch.h"

namespace l1sel {

static_assert(sizeof(Problem) == 7 * sizeof(int64_t), "solvers/batch.py fills 7 int64 a problem");

inline Batch parse_batch(const pybind11::dict& fields) {
  Batch batch{};
  const auto read = [&](auto& field, const char* name) {
    using Field = std::remove_reference_t<decltype(field)>;
    if constexpr (std::is_pointer_v<Field>)
      field = reinterpret_cast<Field>(fields[name].cast<uintptr_t>());
    else
      field = fields[name].cast<Field>();
  };
#define L1SEL_READ(name) read(batch.name, #name)
  L1SEL_READ(problems), L1SEL_READ(size), L1SEL_READ(outputs), L1SEL_READ(max_width);
  L1SEL_READ(doubles), L1SEL_READ(labels), L1SEL_READ(targets), L1SEL_READ(penalty);
  L1SEL_READ(mask), L1SEL_READ(resolution), L1SEL_READ(tolerance), L1SEL_READ(max_iterations);
  L1SEL_READ(warm), L1SEL_READ(weight), L1SEL_READ(bias), L1SEL_READ(unrounded),
      L1SEL_READ(outcomes);
  L1SEL_READ(softmax), L1SEL_READ(factors), L1SEL_READ(pull);
  L1SEL_READ(anchor_weight), L1SEL_READ(anchor_bias), L1SEL_READ(anchors), L1SEL_READ(verified);
#undef L1SEL_READ
  return batch;
}

}  // namespace l1sel
