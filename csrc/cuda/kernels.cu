// One launch solves a whole batch. Teams of blocks take problems from a queue and run each to its
// end, so the host never waits, no problem waits for another, and memory goes by teams.
#include <algorithm>
#include <new>
#include <type_traits>

#include "cuda/check.cuh"
#include "cuda/curvature.cuh"
#include "cuda/gradient.cuh"
#include "cuda/gram_fit.cuh"
#include "cuda/solve.h"

namespace l1sel::cuda {
namespace {

L1SEL_OUTLINED void start_solver(const ProximalState& state, const Batch& batch, int m,
                                 Precision precision) {
  Lanes lanes = Lanes::block();
  Proximal<Lanes>{lanes, batch, m, state, precision}.start();
}

L1SEL_OUTLINED void advance_solver(const ProximalState& state, const Batch& batch, int m,
                                   Precision precision, int blocks) {
  Lanes lanes = Lanes::block();
  Proximal<Lanes> solver{lanes, batch, m, state, precision, 2.0 * blocks};
  while (solver.advance() == Request::kFullGradient) continue;
}

template <class Real> struct StepFit {
  // Doubles that even a small problem may spend on a Hessian.
  static constexpr double kMinHessianEntries = 5.5e5;
  ProximalState state;
  Rows<Real> rows;

  static L1SEL_SHARED bool accepts(const Batch& batch, const Problem& problem) {
    return !uses_gram_matrix(batch, problem);
  }

  static L1SEL_SHARED bool is_needed(const Batch& batch, int m) {
    return Attempt::is_needed(batch, m, sizeof(Real) == 8);
  }

  L1SEL_SHARED StepFit(Arena& arena, const Batch& batch, const Problem& problem, int blocks)
      : state(arena, problem, batch.outputs, batch.softmax, kMinHessianEntries),
        rows(arena, state, batch, problem, blocks) {}

  L1SEL_DEVICE void run(const Team& team, const Batch& batch, int m) const {
    if (!read(team, batch, m)) {
      if (team.is_leader() && thread_index() == 0) batch.outcomes[m] = make_non_finite_outcome();
      return;
    }
    if (team.is_leader()) start_solver(state, batch, m, get_precision<Real>());
    for (;;) {
      team.sync();
      const Request request = state.progress->request;
      if (request == Request::kDone) return;
      if (request == Request::kPass)
        serve_pass(team, state, rows);
      else
        serve_curvature(team, state, rows);
      if (team.is_leader()) advance_solver(state, batch, m, get_precision<Real>(), team.size);
    }
  }

 private:
  L1SEL_OUTLINED bool read(const Team team, const Batch& batch, int m) const {
    return Rows<Real>(rows).read(team, state, batch, m);
  }
};

struct Launch {
  Batch batch;
  Plan plan;
  Task task;
  char* memory;
  unsigned* control;  // the queue's head; then for each team its barrier and its problem
};

L1SEL_SHARED double* take_partials(Arena& arena, int blocks) {
  return arena.take<double>(blocks == 1 ? 2 : int64_t(blocks) * kTileSums);
}

// What all threads of a block read and none changes, kept out of their registers.
template <class Fit> struct Context {
  Attempt attempt;
  alignas(Fit) char fit[sizeof(Fit)];
};

template <template <class> class Fit, class Real>
L1SEL_DEVICE void drain_queue(const Launch& launch) {
  constexpr bool kChecks = std::is_same_v<Fit<Real>, Check<Real>>;
  const Batch& batch = launch.batch;
  const int blocks = launch.plan.blocks, number = block_index() / blocks;
  unsigned *queue = launch.control, *arrivals = queue + 2 * (number + 1), *current = arrivals + 1;
  Arena arena{launch.memory + number * launch.plan.bytes};
  const Team team{block_index() % blocks, blocks, arrivals, take_partials(arena, blocks)};
  auto& context = block_shared<Context<Fit<Real>>>();

  const auto is_needed = [&](int m) {
    const Problem& problem = batch.problems[m];
    return Fit<Real>::accepts(batch, problem) && Fit<Real>::is_needed(batch, m);
  };
  for (;;) {
    if (team.is_leader() && thread_index() == 0) {
      do *current = fetch_add(queue, 1u);
      while (*current < unsigned(batch.size) && !is_needed(*current));
    }
    team.sync();
    const int m = *current;
    if (m >= batch.size) return;
    if (thread_index() == 0) {
      context.attempt = kChecks ? Attempt{batch, 0} : Attempt::of(batch, m, sizeof(Real) == 8);
      Arena rest = arena;
      new (context.fit) Fit<Real>(rest, batch, batch.problems[m], blocks);
    }
    sync_block();
    reinterpret_cast<Fit<Real>*>(context.fit)->run(team, context.attempt.batch, m);
    team.sync();
    if (team.is_leader() && thread_index() == 0) context.attempt.finish(m);
  }
}

// Both precisions share a kernel, because ptxas compiles the solver's logic again for each kernel.
template <template <class> class Fit> L1SEL_KERNEL void solve_batch(const Launch launch) {
  if constexpr (!std::is_same_v<Fit<double>, Check<double>>)
    if (launch.task == Task::kFloat32) return drain_queue<Fit, float>(launch);
  drain_queue<Fit, double>(launch);
}

// Calls action(kernel, bytes of a team of n blocks) for each kernel that has problems to solve.
template <template <class> class Fit, class Real, class Action>
void visit(const Run& run, Action action) {
  const Problem *begin = run.problems, *end = begin + run.batch.size;
  const auto accepts = [&](const Problem& problem) {
    return Fit<Real>::accepts(run.batch, problem);
  };
  if (std::none_of(begin, end, accepts)) return;
  action(solve_batch<Fit>, [&](int blocks) {
    size_t bytes = 0;
    for (const Problem* problem = begin; problem != end; ++problem) {
      if (!accepts(*problem)) continue;
      Arena arena{nullptr};
      take_partials(arena, blocks);
      Fit<Real>(arena, run.batch, *problem, blocks);
      bytes = std::max(bytes, arena.used);
    }
    return bytes;
  });
}

template <class Action> void each_kernel(const Run& run, Action action) {
  if (run.task == Task::kCheck)
    visit<Check, double>(run, action);
  else if (run.task == Task::kFloat64)
    visit<GramFit, double>(run, action), visit<StepFit, double>(run, action);
  else
    visit<GramFit, float>(run, action), visit<StepFit, float>(run, action);
}

}  // namespace

void probe(int device) { resident_blocks(solve_batch<Check>, device); }

Plan plan(const Run& run, int max_teams) {
  int resident = 1 << 30;
  each_kernel(run, [&](auto kernel, auto) {
    resident = std::min(resident, resident_blocks(kernel, run.device));
  });
  Plan plan{std::clamp(max_teams, 1, resident), 1, 0};

  // A block should have a few panels of a small head to itself, or a barrier costs more than it
  // saves.
  double work = 0;
  for (int m = 0; m < run.batch.size; ++m) {
    const Problem& problem = run.problems[m];
    const double outputs = uses_gram_matrix(run.batch, problem) ? problem.width : run.batch.outputs;
    work = std::max(work, double(problem.count) * double(problem.width + 16) * (outputs + 16));
  }
  plan.blocks = int(std::clamp<double>(work / (4096.0 * kBlock), 1, resident / plan.teams));
  each_kernel(run,
              [&](auto, auto bytes) { plan.bytes = std::max(plan.bytes, bytes(plan.blocks)); });
  return plan;
}

void solve(const Run& run, const Plan& plan, char* memory, unsigned* control, void* stream) {
  each_kernel(run, [&](auto kernel, auto) {
    launch(kernel, plan.teams * plan.blocks, Launch{run.batch, plan, run.task, memory, control},
           stream);
    control += control_words(plan) / 2;
  });
}

}  // namespace l1sel::cuda
