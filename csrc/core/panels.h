#pragma once

#include "core/common.h"

namespace l1sel {

// Rows are stored in panels of this many, one column after another. Vector lanes and GPU threads
// then hold adjacent rows, and no width or number of classes leaves any of them idle.
constexpr int kPanel = 128;

template <class Real> struct Panels {
  Real* data;
  int columns;

  L1SEL_SHARED Real* column(int64_t panel, int j) const {
    return data + (panel * columns + j) * kPanel;
  }
  L1SEL_SHARED Real& at(int64_t row, int j) const {
    return column(uint64_t(row) / kPanel, j)[uint64_t(row) % kPanel];
  }
  L1SEL_SHARED Panels from(int64_t panel) const { return {column(panel, 0), columns}; }
  static size_t bytes(int64_t panels, int columns) {
    return panels * columns * kPanel * sizeof(Real);
  }
};

}  // namespace l1sel
