// Exports the Mahalanobis kernel.
#pragma once

#include "bindings/cpu/arrays.h"
#include "cpu/mahalanobis.h"

namespace trajkern::cpu::bindings {

inline void bind_mahalanobis(py::module_& module) {
  py::class_<Mahalanobis>(module, "Mahalanobis", py::module_local())
      .def(py::init([](const std::string& target, const py::array& means, const py::array& centre, const Knn& whitened,
                       const py::array& factor, const py::array& background) {
             const int width = size(means, 1), rank = size(factor, 0, 1, width),
                       background_rank = size(background, 0, 0, width);
             checked<float>(factor, {whitened.bank().width, width});
             return new Mahalanobis(find_target(target),
                                    {width, background_rank, values(means, {whitened.bank().count, width}),
                                     values(centre, {width}), &whitened, checked<float>(factor, {rank, width}),
                                     checked<float>(background, {background_rank, width})});
           }),
           py::keep_alive<1, 3>(), py::keep_alive<1, 4>(), py::keep_alive<1, 5>())
      .def("run", [](const Mahalanobis& op, const py::array& x, bool with_background, int threads) {
        check_threads(threads);
        const int64_t batch = extent(x, 0);
        const Values input = values(x, {batch, op.model().width});
        py::array_t<float> distances(batch), background(with_background ? batch : 0);
        py::array_t<int64_t> classes(batch);
        {
          py::gil_scoped_release release;
          op.run(input, batch, distances.mutable_data(), classes.mutable_data(),
                 with_background ? background.mutable_data() : nullptr, threads);
        }
        return py::make_tuple(distances, classes, background);
      });
}

}  // namespace trajkern::cpu::bindings
