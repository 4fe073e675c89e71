// Sums the Gram matrix in one pass over the rows, and solves the Lasso on it.
#pragma once

#include "core/lasso.h"
#include "core/routing.h"
#include "cuda/input.cuh"

namespace l1sel::cuda {

// `rounding` is the relative error of the entries of `lasso.gram`.
L1SEL_OUTLINED void solve_gram(GramLasso lasso, int groups, const Batch& batch, int m,
                               double rounding) {
  // Each step of a sweep waits for the one before, so keep what they touch in shared memory.
  Arena shared_arena{block_shared<Stage>().columns};
  double* vectors = shared_arena.take<double>(int64_t(groups) * GramLasso::kVectors * lasso.size);
  if (shared_arena.used <= sizeof(Stage)) lasso.vectors = vectors;
  double* hessian = shared_arena.take<double>(int64_t(lasso.size) * lasso.size);
  if (shared_arena.used <= sizeof(Stage)) lasso.hessian = hessian;
  Lanes lanes = Lanes::block();
  if (!lasso.prepare(lanes, batch, m))
    return lanes.once([&] { batch.outcomes[m] = make_non_finite_outcome(); });
  Lanes own = groups == 1 && lasso.size > 4 * kWarp ? lanes : Lanes::warp();
  const int group = thread_index() / own.size;
  for (int k = group; group < groups && k < batch.outputs; k += groups)
    lasso.solve(own, batch, m, k, group, rounding);
  sync_block();
  const Outcome outcome = lasso.outcome(lanes);
  lanes.once([&] { batch.outcomes[m] = outcome; });
}

template <class Real> struct GramFit {
  GramLasso layout;
  int groups;

  static L1SEL_SHARED bool accepts(const Batch& batch, const Problem& problem) {
    return uses_gram_matrix(batch, problem);
  }

  static L1SEL_SHARED bool is_needed(const Batch& batch, int m) {
    return Attempt::is_needed(batch, m, sizeof(Real) == 8);
  }

  L1SEL_SHARED GramFit(Arena& arena, const Batch& batch, const Problem& problem, int)
      : layout(arena, int(problem.width), batch.outputs, min_of(batch.outputs, +kWarps)),
        groups(min_of(batch.outputs, +kWarps)) {}

  L1SEL_DEVICE void run(const Team& team, const Batch& batch, int m) const {
    const GramLasso lasso = layout;
    const Input<Real> input(batch, m, lasso.estimates);
    input.estimate(team);
    products<Real>(team, input, input, true, input.problem.count, [&](int i, int j, double sum) {
      lasso.gram[int64_t(i) * lasso.order + j] = sum;
    });
    if (team.is_leader())
      solve_gram(lasso, groups, batch, m, estimate_gram_rounding<Real>(input.problem));
  }
};

}  // namespace l1sel::cuda
