#pragma once

#include "core/batch.h"

namespace l1sel::cuda {

// A batch is solved in float32 first. The float64 run takes only those problems whose outcome has a
// gap over the tolerance, so outcomes must start that way. A check may follow each.
enum class Task { kFloat32, kFloat64, kCheck };

struct Run {
  Batch batch;
  const Problem* problems;  // the host's copy
  Task task;
  int device;
};

// A team of blocks solves one problem at a time, in memory of its own.
struct Plan {
  int teams, blocks;  // blocks of each team
  size_t bytes;       // of each team
};

// Throws unless the driver can run these kernels on the device.
void probe(int device);

Plan plan(const Run& run, int max_teams);

// Words of zeroed memory that solve() needs for the teams to coordinate.
inline int control_words(const Plan& plan) { return 4 * (plan.teams + 1); }

// Only queues the work.
void solve(const Run& run, const Plan& plan, char* memory, unsigned* control, void* stream);

}  // namespace l1sel::cuda
