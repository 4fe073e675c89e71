// Solves one problem. Compiled once for each instruction set.
#include "core/routing.h"
#include "cpu/curvature.h"
#include "cpu/dual_correction.h"
#include "cpu/gradient.h"
#include "cpu/gram_fit.h"

namespace l1sel::cpu::L1SEL_ISA {
namespace {

// Doubles that even a small problem may spend on a Hessian.
constexpr double kMinHessianEntries = 2e6;

template <class Source, class Real> void fit_by_steps(Team& team, const Batch& batch, int m) {
  const Problem& problem = batch.problems[m];
  Arena measure{nullptr}, measure_rows{nullptr};
  const ProximalState shape(measure, problem, batch.outputs, batch.softmax, kMinHessianEntries);
  Rows<Real>(measure_rows, team, shape, batch, problem);
  const Memory memory(measure.used, false), row_memory(measure_rows.used);
  Arena arena{memory.as<char>()}, row_arena{row_memory.as<char>()};
  const ProximalState state(arena, problem, batch.outputs, batch.softmax, kMinHessianEntries);
  const Rows<Real> rows(row_arena, team, state, batch, problem);

  if (!rows.template read<Source>(batch, problem)) {
    batch.outcomes[m] = make_non_finite_outcome();
    return;
  }
  Lanes lanes{team, state.outputs * state.block_area() > 20000};
  Proximal<Lanes, true> solver{lanes, batch, m, state, get_precision<Real>()};
  solver.start();
  rows.locate_entries();
  for (Request request = Request::kPass; request != Request::kDone; request = solver.advance()) {
    if (request == Request::kPass)
      serve_pass(rows);
    else if (request == Request::kFullGradient)
      serve_full_gradient(rows);
    else if (request == Request::kCorrectedGap)
      serve_corrected_gap(rows);
    else
      rows.locate_entries(), serve_curvature(rows);
  }
}

template <class Source, class Real> void fit(Team& team, const Batch& batch, int m) {
  constexpr bool kPrecise = sizeof(Real) == 8;
  if (!Attempt::is_needed(batch, m, kPrecise)) return;
  const Attempt attempt = Attempt::of(batch, m, kPrecise);
  if (uses_gram_matrix(batch, batch.problems[m]))
    fit_by_gram<Source, Real>(team, attempt.batch, m);
  else
    fit_by_steps<Source, Real>(team, attempt.batch, m);
  attempt.finish(m);
}

}  // namespace

void solve(Team& team, const Batch& batch, int m) {
  if (batch.doubles)
    fit<double, float>(team, batch, m), fit<double, double>(team, batch, m);
  else
    fit<float, float>(team, batch, m), fit<float, double>(team, batch, m);
}

}  // namespace l1sel::cpu::L1SEL_ISA
