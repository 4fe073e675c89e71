// The memory that the proximal solver shares with a back end, and what it may ask of one.
#pragma once

#include "core/quadratic.h"
#include "core/scaling.h"

namespace l1sel {

enum class Request : int {
  // From `weights`: the mean loss and tail into `sums`, and `gradient` on the working sets. The
  // back end keeps each row's derivatives for the next two.
  kPass,
  kFullGradient,  // `gradient` everywhere
  // `mass`, `mean` and `diagonal`, and the lower triangle of each output's Hessian block about that
  // mean; or, if `joint`, of the Hessian of all entries about zero.
  kCurvature,
  // Optional. Changes the last pass's probabilities so that the gradient changes by about `work`
  // (outputs, width). Leaves the actual change there, and the chi-square divergence in `sums`.
  kCorrectedGap,
  kDone,
};

// Scalars that live from one request to the next.
struct Progress {
  Request request;
  int passes, entries;  // entries: the length of all working sets, padding included
  int pairs;            // quasi-Newton pairs seen since the curvature was measured
  int age, idle_count;  // passes since then, and since anything improved
  bool complete;        // whether the working sets hold every unlocked weight
  bool stale;           // whether to measure the curvature again
  bool joint;           // whether one Hessian spans all outputs
  double loss, tail, objective, gap;
  double pull, ridge;    // the pull, and its term of the objective
  double outside_ridge;  // the part of that from weights outside the working sets
  double inflation;     // of the weights without a penalty; negative while it is yet to be measured
  double oversampling;  // of the rows for a Hessian
  double length, predicted_change;  // of the step under trial, and the decrease its slope predicts
  double gain;                      // the largest such decrease since the last full gradient
  double correction_threshold;      // the predicted decrease below which to try kCorrectedGap
  double curvature_objective, full_gap, best_objective, best_gap;
};

// One output's working set: entries [start, start + count), of which the first `block` have a dense
// Hessian. Only a support too large for the memory allowed spills past it.
struct WorkingSet {
  int start, count, block;
  ActiveSetShape active_set;
  double threshold;    // the score that a zero weight needs to join
  double mass;         // the mean curvature of the rows
  double spill_scale;  // on the diagonal of the spilled weights; 0 until some have spilled
};

struct ProximalState {
  static constexpr int kMemory = 8;

  int outputs;
  int width;  // features, then a column of ones for the bias
  int max_block, pulled_block, max_joint, capacity;
  int memory;  // quasi-Newton pairs; a very large head keeps fewer, since reading them is costly
  Progress* progress;
  double* sums;               // (2)
  ColumnEstimate* estimates;  // (width + outputs), targets last
  Column* columns;
  double* class_frequencies;  // (outputs): how often each class occurs

  // Dense, (outputs, width).
  double *weights, *gradient, *costs, *anchors;
  int* entry;  // in the working sets, or -1

  // By entry of the working sets.
  WorkingSet* sets;
  int* cell;  // into the dense arrays; -1 for padding
  double *cost, *point, *slope, *trial_point, *model_slope, *step, *work, *member, *mean, *diagonal;
  float *point_changes, *slope_changes;  // (memory, entries): changes of the point and of the slope

  double *hessians, *bases, *scratch;  // by block

  L1SEL_SHARED ProximalState(Arena& arena, const Problem& problem, int targets, bool softmax,
                             double min_hessian_entries)
      : outputs(targets), width(int(problem.width) + 1), capacity(outputs * padded(width)) {
    // Blocks may take twice the memory of features and logits, and a softmax's the time of some
    // tens of passes. A Lasso comes here with few rows, and needs its whole support in the block.
    const double rows = double(problem.count);
    const double area = max_of(rows * (width + outputs) / 2, min_hessian_entries);
    const double by_memory = sqrt(area / outputs);
    const double usual = softmax ? max_of(192.0, 4 * sqrt(rows)) : 2 * rows + 32;
    // Two classes have one block between them, with no coupling left out, so it earns more room.
    const double by_time = softmax && outputs == 2 ? 3 * usual : usual;
    max_block = padded(int(min_of<double>(width, max_of(48.0, min_of(by_memory, by_time)))));
    pulled_block = min_of(max_block, padded(int(usual)));
    const int joint = padded(int(min_of<double>(capacity, sqrt(area))));
    max_joint = softmax && joint >= padded(1) * outputs ? joint : 0;
    const int64_t cells = max_of(outputs * block_area(), int64_t(max_joint) * max_joint);

    memory = capacity > 200000 ? kMemory / 2 : +kMemory;
    progress = arena.take<Progress>(1);
    sums = arena.take<double>(2);
    estimates = arena.take<ColumnEstimate>(width + outputs);
    columns = arena.take<Column>(width + outputs);
    class_frequencies = arena.take<double>(outputs);
    sets = arena.take<WorkingSet>(outputs);
    cell = arena.take<int>(capacity);
    entry = arena.take<int>(capacity);
    double** arrays[] = {&weights, &gradient,    &costs,       &cost,   &point,
                         &slope,   &trial_point, &step,        &work,   &mean,
                         &member,  &diagonal,    &model_slope, &anchors};
    for (double** array : arrays) *array = arena.take<double>(capacity);
    point_changes = arena.take<float>(int64_t(memory) * capacity);
    slope_changes = arena.take<float>(int64_t(memory) * capacity);
    hessians = arena.take<double>(cells);
    bases = arena.take<double>(cells);
    scratch =
        arena.take<double>(int64_t(ActiveSet::kScratch) * max_of(outputs * max_block, max_joint));
  }

  // A block over a small part of the set is not worth its cost. A pull conditions the problem, so
  // that a smaller block does.
  L1SEL_SHARED int block_for(int count, double pull) const {
    if (pull < 2e-4) return 2 * count > 3 * max_block ? 8 : min_of(count, max_block);
    return count > 3 * pulled_block ? 8 : min_of(count, pulled_block);
  }

  // With `keeps_scale`, the set has been sized before.
  L1SEL_SHARED void resize_set(int k, int count, double threshold, double pull,
                               bool keeps_scale) const {
    const int block = block_for(count, pull);
    const bool is_similar = keeps_scale && block == sets[k].block;
    sets[k] = {0, count, block, {0, 0}, threshold, 0, is_similar ? sets[k].spill_scale : 0};
  }

  L1SEL_SHARED int64_t block_area() const { return int64_t(max_block) * max_block; }

  // From the means over rows of output k's curvature, and of that times entry t's column and
  // square.
  L1SEL_SHARED void set_mass(int k, double mass) const { sets[k].mass = max_of(mass, 1e-300); }
  L1SEL_SHARED void set_moments(int k, int t, double first, double second) const {
    const double mass = sets[k].mass, square = second / mass;
    mean[t] = first / mass;
    diagonal[t] = mass * (max_of(square - mean[t] * mean[t], 1e-6 * square) + 1e-30);
  }

  // Its row stride is padded(sets[k].block).
  L1SEL_SHARED double* hessian(int k) const { return hessians + k * block_area(); }
};

}  // namespace l1sel
