// Exports the kernel for the MLP's surprise.
#pragma once

#include "bindings/cpu/arrays.h"
#include "bindings/cpu/signals.h"
#include "cpu/surprise.h"

namespace trajkern::cpu::bindings {

inline void bind_surprise(py::module_& module) {
  py::class_<Surprise>(module, "Surprise", py::module_local())
      .def(py::init([](const std::string& target, const py::array& routes, const py::array& w1, const py::array& bias1,
                       const py::array& w2, const py::array& b2, const py::array& scale, bool bfloat16) {
             const int classes = size(routes, 0), layers = size(routes, 1, 2), width = size(routes, 2),
                       hidden = size(w1, 0);
             return new Surprise(find_target(target),
                                 {classes, layers, width, hidden, values(routes, {classes, layers, width}),
                                  checked<float>(w1, {hidden, width}), checked<float>(bias1, {layers - 1, hidden}),
                                  checked<float>(w2, {width, hidden}), checked<float>(b2, {width}),
                                  checked<float>(scale, {layers - 1, width})},
                                 bfloat16);
           }),
           py::keep_alive<1, 3>())
      .def("run", [](const Surprise& op, const py::array& states, const py::array& classes, int threads) {
        check_threads(threads);
        const int64_t batch = extent(states, 0), layers = op.model().layers;
        const Values input = values(states, {batch, layers, op.model().width});
        const int64_t* labels = checked<int64_t>(classes, {batch});
        py::array_t<float> terms({batch, layers - 1});
        interruptibly([&] { op.run(input, labels, batch, terms.mutable_data(), threads); });
        return terms;
      });
}

}  // namespace trajkern::cpu::bindings
