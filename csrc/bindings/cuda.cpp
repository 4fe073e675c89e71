#include "bindings/batch.h"
#include "cuda/solve.h"

namespace py = pybind11;
using namespace l1sel;

PYBIND11_MODULE(_cuda, module) {
  module.def("probe", cuda::probe);
  struct Job {
    cuda::Run run;
    cuda::Plan plan;
  };
  py::class_<Job>(module, "Job", py::module_local())
      .def(py::init(
          [](const py::dict& fields, uintptr_t table, int task, int device, int max_teams) {
            const cuda::Run run{parse_batch(fields), reinterpret_cast<const Problem*>(table),
                                cuda::Task(task), device};
            return Job{run, cuda::plan(run, max_teams)};
          }))
      .def_property_readonly("teams", [](const Job& job) { return job.plan.teams; })
      .def_property_readonly("bytes",
                             [](const Job& job) { return job.plan.teams * job.plan.bytes; })
      .def_property_readonly("control_words",
                             [](const Job& job) { return cuda::control_words(job.plan); })
      .def(
          "launch",
          [](const Job& job, uintptr_t memory, uintptr_t control, uintptr_t stream) {
            cuda::solve(job.run, job.plan, reinterpret_cast<char*>(memory),
                        reinterpret_cast<unsigned*>(control), reinterpret_cast<void*>(stream));
          },
          py::call_guard<py::gil_scoped_release>());
}
