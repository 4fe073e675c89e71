#include <pybind11/stl.h>

#include "bindings/batch.h"
#include "cpu/solve.h"

namespace py = pybind11;
using namespace l1sel;

namespace {

// Lets Ctrl-C stop a call that has released the GIL.
void raise_pending_signal() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

bool is_main_thread() {
  const py::object main = py::module_::import("threading").attr("main_thread")();
  return main.attr("ident").cast<unsigned long>() == PyThread_get_thread_ident();
}

void solve(const py::dict& fields, const std::string& instruction_set, int count,
           uintptr_t parallel) {
  const Batch batch = parse_batch(fields);
  // Other threads get no signals, and one that asks for the GIL while Python exits is killed.
  const cpu::Threads threads{count, reinterpret_cast<cpu::Parallel>(parallel),
                             is_main_thread() ? raise_pending_signal : nullptr};
  py::gil_scoped_release release;
  cpu::solve(batch, instruction_set, threads);
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("solve", solve);
}
