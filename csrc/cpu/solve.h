#pragma once

#include <string>
#include <vector>

#include "core/batch.h"
#include "cpu/team.h"

namespace l1sel::cpu {

// Those that this build has and this CPU runs, fastest first.
std::vector<std::string> instruction_sets();

void solve(const Batch& batch, const std::string& instruction_set, const Threads& threads);

}  // namespace l1sel::cpu
