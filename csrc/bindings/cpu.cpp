// Exports the CPU kernels, as one translation unit, since pybind11 is slow to compile.
#include "bindings/cpu/formula.h"
#include "bindings/cpu/knn.h"
#include "bindings/cpu/linear_surprise.h"
#include "bindings/cpu/mahalanobis.h"
#include "bindings/cpu/paths.h"
#include "bindings/cpu/surprise.h"

using namespace trajkern::cpu;
using namespace trajkern::cpu::bindings;

PYBIND11_MODULE(_cpu, module) {
  module.def("targets", [] {
    py::list names;
    for (const Target* target : available_targets()) names.append(target->name);
    return names;
  });
  module.def("_borrow_threads", [](uintptr_t parallel, uintptr_t thread_number) {
    borrow_threads(reinterpret_cast<OpenMpParallel>(parallel), reinterpret_cast<int (*)()>(thread_number));
  });
  bind_knn(module);
  bind_mahalanobis(module);
  bind_surprise(module);
  bind_linear_surprise(module);
  bind_paths(module);
  bind_formula(module);
}
