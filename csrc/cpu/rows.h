// One problem's rows, standardised and in panels, as the proximal solver's requests read them.
#pragma once

#include "core/proximal.h"
#include "cpu/lanes.h"
#include "cpu/panels.h"
#include "cpu/products.h"

namespace l1sel::cpu::L1SEL_ISA {

template <class Real> struct Rows {
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;
  static constexpr int kStrip = 8;  // vectors of one column that are held in registers
  static constexpr int kStripRows = kStrip * kWidth;
  static constexpr int kFlush = 16;  // panels summed in Real before the sums move to float64

  static constexpr int kMaxChunks = 32;

  Team& team;
  const ProximalState& s;
  bool softmax, labelled, weighted;
  int64_t count;
  Chunks chunks;
  Panels<Real> x;             // its last column is 1 for a row and 0 for padding
  Panels<Real> y;             // the class, or the targets
  Panels<Real> row_weights;   // 0 for padding
  Panels<Real> derivatives;   // of each row's weighted loss by each output, at the last pass
  Panels<Real> curvatures;    // of the same; in their memory, unless a joint Hessian may need both
  Panels<Real> joint_sample;  // each row's weight in a joint Hessian
  int* offset;                // of each entry's column in a panel

  Rows(Arena& arena, Team& threads, const ProximalState& state, const Batch& batch,
       const Problem& problem)
      : team(threads),
        s(state),
        softmax(batch.softmax),
        labelled(batch.labels != nullptr),
        weighted(problem.row_weights != nullptr),
        count(problem.count),
        chunks(ceil_div(count, kPanel), s.outputs * s.width > 20000 ? 2 : 5, kMaxChunks) {
    const auto take = [&](int columns) {
      return Panels<Real>{arena.take<Real>(chunks.panels * columns * kPanel), columns};
    };
    x = take(s.width), y = take(labelled ? 1 : s.outputs), derivatives = take(s.outputs);
    row_weights = take(1), joint_sample = take(1);
    curvatures = s.max_joint ? take(s.outputs) : derivatives;
    offset = arena.take<int>(s.capacity);
  }

  V present(int64_t panel, int row) const { return load(x.column(panel, s.width - 1) + row); }

  V row_weight(int64_t panel, int row) const { return load(row_weights.column(panel, 0) + row); }

  V one_hot(V labels, int k) const { return labels == Real(k) ? splat(Real(1)) : V{}; }

  V target(int64_t panel, int row, int k) const {
    return labelled ? one_hot(load(y.column(panel, 0) + row), k) : load(y.column(panel, k) + row);
  }

  // Whether whole matrix products beat reading only the working sets' columns.
  bool dense() const {
    constexpr int kHeight = Coefficients<Real>::kHeight;
    return 3 * int64_t(s.progress->entries) > ceil_div(s.outputs, kHeight) * kHeight * s.width;
  }

  const Real* panel_after(int64_t panel) const {
    return x.column(min_of(panel + 1, chunks.panels - 1), 0);
  }

  void locate_entries() const {
    for (int k = 0; k < s.outputs; ++k)
      for (int t = s.sets[k].start; t < s.sets[k].start + s.sets[k].count; ++t)
        offset[t] = (s.cell[t] - k * s.width) * kPanel;
  }

  // The means over rows of `size` quantities. add(panel, sums) adds one panel's contribution to
  // each.
  template <class Add> void average(int size, double* means, Add add) const {
    const int whole = padded(size);
    const Memory partials(size_t(chunks.count) * whole * sizeof(double));
    team.run(chunks.count, [&](int chunk) {
      double* partial = partials.as<double>() + int64_t(chunk) * whole;
      memset(partial, 0, whole * sizeof(double));
      const Memory buffer(whole * sizeof(V));
      V* sums = buffer.as<V>();
      for (int64_t first = chunks.begin(chunk); first < chunks.end(chunk); first += kFlush) {
        memset(sums, 0, whole * sizeof(V));
        for (int64_t panel = first; panel < min_of(first + kFlush, chunks.end(chunk)); ++panel)
          add(panel, sums);
        for (int t = 0; t < whole; t += 4)
          store(partial + t, load<double, 4>(partial + t) +
                                 totals(sums[t], sums[t + 1], sums[t + 2], sums[t + 3]));
        team.checkpoint();
      }
    });
    double* all = partials.as<double>();
    for (int chunk = 1; chunk < chunks.count; ++chunk)
      for (int t = 0; t < size; ++t) all[t] += all[int64_t(chunk) * whole + t];
    const double row_fraction = 1.0 / double(count);
    for (int t = 0; t < size; ++t) means[t] = all[t] * row_fraction;
  }

  template <class Body> void each_panel(Body body) const {
    team.run(chunks.count, [&](int chunk) {
      for (int64_t panel = chunks.begin(chunk); panel < chunks.end(chunk); ++panel) body(panel);
    });
  }

  // means[k][j] becomes the mean over rows of left_k x_j; with two `Powers`, those of left_k x_j^2
  // follow. fill(chunk, panel) is called first, to write that panel of `left`.
  template <int Powers, class Fill>
  void average_products(Panels<Real> left, double* means, Fill fill) const {
    const int64_t cells = int64_t(s.outputs) * s.width, size = Powers * cells;
    constexpr int kGroupSize = 4;  // panels that are summed in Real
    const auto add = [&](int64_t first, int64_t end, Span outputs, Span columns, double* sums) {
      const Panels<Real> a = left.from(first), b = x.from(first);
      const int panels = int(min_of<int64_t>(kGroupSize, end - first));
      add_products(a, outputs, b, columns, panels, false, sums, s.width);
      if constexpr (Powers == 2)
        add_products<true>(a, outputs, b, columns, panels, false, sums + cells, s.width);
      team.checkpoint();
    };
    // With sums of its own, a chunk reads its rows once. A large head cannot afford those.
    const bool fused = 8 * int64_t(s.outputs) * (chunks.count - 1) <= count;
    const Memory partials(fused * (chunks.count - 1) * size * sizeof(double));
    memset(means, 0, size * sizeof(double));
    team.run(chunks.count, [&](int chunk) {
      double* sums = fused && chunk ? partials.as<double>() + (chunk - 1) * size : means;
      if (sums != means) memset(sums, 0, size * sizeof(double));
      for (int64_t first = chunks.begin(chunk), end = chunks.end(chunk); first < end;
           first += kGroupSize) {
        for (int64_t panel = first; panel < min_of(first + kGroupSize, end); ++panel)
          fill(chunk, panel);
        fused ? add(first, end, {0, s.outputs}, {0, s.width}, sums) : team.checkpoint();
      }
    });
    for (int chunk = 1; fused && chunk < chunks.count; ++chunk)
      for (int64_t i = 0; i < size; ++i) means[i] += partials.as<double>()[(chunk - 1) * size + i];
    constexpr int kOutputs = 120, kColumns = 128;  // of one task
    const int across = int(ceil_div(s.width, kColumns));
    team.run(fused ? 0 : int(ceil_div(s.outputs, kOutputs)) * across, [&](int task) {
      const int k = task / across * kOutputs, j = task % across * kColumns;
      for (int64_t first = 0; first < chunks.panels; first += kGroupSize)
        add(first, chunks.panels, {k, min_of(k + kOutputs, s.outputs)},
            {j, min_of(j + kColumns, s.width)}, means);
    });
    const double row_fraction = 1.0 / double(count);
    for (int64_t i = 0; i < size; ++i) means[i] *= row_fraction;
  }

  // Fills the panels, `columns` and `class_frequencies`. False if the features are not finite.
  template <class Source> bool read(const Batch& batch, const Problem& problem) const {
    const Table<Source> features{problem, static_cast<const Source*>(problem.x), problem.stride,
                                 s.width - 1};
    for (int64_t panel = 0; panel < chunks.panels; ++panel)
      pack_row_weights(problem, panel, row_weights.column(panel, 0));
    if (!measure(features, x, 0, batch.resolution)) return false;
    each_panel([&](int64_t panel) {
      pack_ones(problem, panel, x.column(panel, s.width - 1));
      for (int j = 0; j < s.width - 1; ++j) rescale(panel, x.column(panel, j), s.columns[j]);
    });
    if (labelled)
      read_labels(batch, problem);
    else if (softmax)
      read_probabilities(batch, problem);
    else
      read_targets(batch, problem);
    return true;
  }

 private:
  template <class Source>
  bool measure(const Table<Source>& table, Panels<Real> to, int first, double resolution) const {
    ColumnEstimate* estimates = s.estimates + first;
    table.estimate(estimates);
    const Memory buffer(2 * table.width * sizeof(double));
    const double* moments = buffer.as<double>();
    average(2 * table.width, buffer.as<double>(), [&](int64_t panel, V* sums) {
      table.pack(panel, estimates, to.column(panel, 0));
      for (int j = 0; j < table.width; ++j) {
        V sum{}, squares{};
        for (int row = 0; row < kPanel; row += kWidth) {
          const V value = load(to.column(panel, j) + row), part = value * row_weight(panel, row);
          sum += part, squares += part * value;
        }
        sums[2 * j] += sum, sums[2 * j + 1] += squares;
      }
    });
    for (int j = 0; j < table.width; ++j) {
      if (!(moments[2 * j + 1] < kLocked)) return false;
      s.columns[first + j] = standardise(estimates[j], moments[2 * j], moments[2 * j + 1],
                                         table.problem.intercept, resolution);
    }
    return true;
  }

  void rescale(int64_t panel, Real* column, const Column& by) const {
    const Real factor = Real(by.factor), offset = Real(by.offset);
    for (int row = 0; row < kPanel; row += kWidth)
      store(column + row, load(column + row) * factor + present(panel, row) * offset);
  }

  void read_labels(const Batch& batch, const Problem& problem) const {
    memset(y.column(chunks.panels - 1, 0), 0, kPanel * sizeof(Real));
    memset(s.class_frequencies, 0, s.outputs * sizeof(double));
    const double row_fraction = 1.0 / double(count);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t label = batch.labels[problem.row(i)];
      y.data[i] = Real(label);
      s.class_frequencies[label] += row_fraction * problem.row_weight(i);
    }
  }

  void read_probabilities(const Batch& batch, const Problem& problem) const {
    const Table<double> table{problem, batch.targets, s.outputs, s.outputs};
    ColumnEstimate* unchanged = s.estimates + s.width;
    for (int k = 0; k < s.outputs; ++k) unchanged[k] = {0, 1};
    average(s.outputs, s.class_frequencies, [&](int64_t panel, V* sums) {
      table.pack(panel, unchanged, y.column(panel, 0));
      for (int k = 0; k < s.outputs; ++k)
        for (int row = 0; row < kPanel; row += kWidth)
          sums[k] += target(panel, row, k) * row_weight(panel, row);
    });
  }

  void read_targets(const Batch& batch, const Problem& problem) const {
    measure(Table<double>{problem, batch.targets, s.outputs, s.outputs}, y, s.width, 0);
    Lanes lanes{team};
    const double unit = get_common_target_unit(lanes, s);
    each_panel([&](int64_t panel) {
      for (int k = 0; k < s.outputs; ++k)
        rescale(panel, y.column(panel, k), s.columns[s.width + k].in_unit(unit));
    });
  }
};

}  // namespace l1sel::cpu::L1SEL_ISA
