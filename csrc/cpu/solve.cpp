#include "cpu/solve.h"

#include <algorithm>
#include <stdexcept>

#ifdef L1SEL_X86
#include <cpuid.h>
#endif

namespace l1sel::cpu {

using Solver = void(Team&, const Batch&, int);
namespace portable {
Solver solve;
}
namespace avx2 {
Solver solve;
}
namespace avx512 {
Solver solve;
}

namespace {

struct Kernels {
  const char* name;
  Solver* solve;
};

std::vector<Kernels> detect() {
  std::vector<Kernels> found;
#ifdef L1SEL_X86
  // __builtin_cpu_supports needs a runtime library that Clang does not link on Windows.
  const auto has_all = [](unsigned bits, unsigned required) {
    return (bits & required) == required;
  };
  unsigned basic = 0, extended = 0, saved = 0, a, b, c, d;
  __get_cpuid(1, &a, &b, &basic, &d);
  __get_cpuid_count(7, 0, &a, &extended, &c, &d);
  if (has_all(basic, bit_OSXSAVE | bit_AVX | bit_FMA))
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  constexpr unsigned kYmm = 0x06, kZmm = 0xe6;  // the registers that the system must save
  if (has_all(saved, kZmm) &&
      has_all(extended, bit_AVX512F | bit_AVX512DQ | bit_AVX512VL | bit_AVX512BW))
    found.push_back({"avx512", avx512::solve});
  if (has_all(saved, kYmm) && has_all(extended, bit_AVX2)) found.push_back({"avx2", avx2::solve});
#endif
  found.push_back({"portable", portable::solve});
  return found;
}

// Once, since CPUID is slow in a virtual machine. Never freed: a daemon thread may outlive exit().
const std::vector<Kernels>& kAvailable = *new std::vector<Kernels>(detect());

#ifdef L1SEL_EAGER_THREADS
// So that ThreadSanitizer sees small problems shared too.
constexpr double kWorkToStart = 1, kWorkToWake = 1;
#else
// Starting a thread, or waking a borrowed one, costs about as much as reading this many features.
constexpr double kWorkToStart = 3e5, kWorkToWake = 1e5;
#endif

int count_useful_threads(const Batch& batch, const Threads& threads) {
  double work = 0;
  for (int m = 0; m < batch.size; ++m) {
    const Problem& problem = batch.problems[m];
    const double readings = batch.softmax ? 3.0 * batch.outputs : 1 + problem.width / 64.0;
    work += double(problem.count + 500) * double(problem.width) * readings;
  }
  return int(
      std::clamp(work / (threads.borrow ? kWorkToWake : kWorkToStart), 1.0, double(threads.count)));
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels& kernels : kAvailable) names.push_back(kernels.name);
  return names;
}

void solve(const Batch& batch, const std::string& instruction_set, const Threads& threads) {
  for (const Kernels& kernels : kAvailable) {
    if (instruction_set != kernels.name) continue;
    auto solve_all = [&](Team& team) {
      team.run(batch.size, [&](int m) { kernels.solve(team, batch, m); });
    };
    const auto lead = [](Team& team, void* body) {
      (*static_cast<decltype(solve_all)*>(body))(team);
    };
    return Team::gather(threads, count_useful_threads(batch, threads), lead, &solve_all);
  }
  throw std::invalid_argument("this CPU or build has no instruction set '" + instruction_set + "'");
}

}  // namespace l1sel::cpu
