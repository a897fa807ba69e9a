// Exports the linear surprise kernel.
#pragma once

#include "bindings/cpu/arrays.h"
#include "bindings/cpu/signals.h"
#include "cpu/linear_surprise.h"

namespace trajkern::cpu::bindings {

inline void bind_linear_surprise(py::module_& module) {
  py::class_<LinearSurprise>(module, "LinearSurprise", py::module_local())
      .def(py::init([](const std::string& target, const py::array& routes, const py::array& weights,
                       const py::array& scale, const py::array& widths) {
             const int classes = size(routes, 0), layers = size(widths, 0, 2);
             const int64_t* given = checked<int64_t>(widths, {layers});
             std::vector<int> sizes;
             int64_t width = 0, weight_count = 0;
             for (int layer = 0; layer < layers; ++layer) {
               sizes.push_back(within(given[layer], 1, kMaxWidth));
               width = within(width + sizes[layer], 1, INT32_MAX);
               if (layer) weight_count += int64_t{sizes[layer - 1]} * sizes[layer];
             }
             return new LinearSurprise(find_target(target), {classes, sizes, values(routes, {classes, width}),
                                                             checked<float>(weights, {weight_count}),
                                                             checked<float>(scale, {width - sizes[0]})});
           }),
           py::keep_alive<1, 3>())
      .def("run", [](const LinearSurprise& op, const py::array& paths, const py::array& classes, int threads) {
        check_threads(threads);
        const int64_t batch = extent(paths, 0);
        const Values input = values(paths, {batch, op.path_width()});
        const int64_t* labels = checked<int64_t>(classes, {batch});
        py::array_t<float> terms({batch, op.transitions()});
        float* output = terms.mutable_data();
        interruptibly([&] { op.run(input, labels, batch, output, threads); });
        return terms;
      });
}

}  // namespace trajkern::cpu::bindings
