// Exports the Mahalanobis kernel.
#pragma once

#include "bindings/cpu/arrays.h"
#include "bindings/cpu/signals.h"
#include "cpu/mahalanobis.h"

namespace trajkern::cpu::bindings {

// `exact` has no rows if there is no need of it.
inline Factor factor_of(const py::array& rounded, const py::array& exact, int width) {
  const int rank = size(rounded, 0, 0, width);
  return {rank, checked<float>(rounded, {rank, width}),
          extent(exact, 0) ? checked<double>(exact, {rank, width}) : nullptr};
}

inline void bind_mahalanobis(py::module_& module) {
  py::class_<Mahalanobis>(module, "Mahalanobis", py::module_local())
      .def(py::init([](const std::string& target, const py::array& means, const py::array& centre, const Knn& whitened,
                       const py::array& weights, const py::array& offsets, const py::array& factor,
                       const py::array& exact_factor, const py::array& background, const py::array& exact_background) {
             const int width = size(means, 1);
             const int64_t classes = whitened.bank().count;
             checked<float>(factor, {whitened.bank().width, width});
             return new Mahalanobis(
                 find_target(target),
                 {width, values(means, {classes, width}), values(centre, {width}), &whitened,
                  checked<double>(weights, {classes, width}), checked<double>(offsets, {classes}),
                  factor_of(factor, exact_factor, width), factor_of(background, exact_background, width)});
           }),
           py::keep_alive<1, 3>(), py::keep_alive<1, 4>(), py::keep_alive<1, 5>(), py::keep_alive<1, 6>(),
           py::keep_alive<1, 7>(), py::keep_alive<1, 9>(), py::keep_alive<1, 11>())
      .def("run", [](const Mahalanobis& op, const py::array& x, bool with_background, int threads) {
        check_threads(threads);
        const int64_t batch = extent(x, 0);
        const Values input = values(x, {batch, op.model().width});
        py::array_t<float> distances(batch), background(with_background ? batch : 0);
        py::array_t<int64_t> classes(batch);
        interruptibly([&] {
          op.run(input, batch, distances.mutable_data(), classes.mutable_data(),
                 with_background ? background.mutable_data() : nullptr, threads);
        });
        return py::make_tuple(distances, classes, background);
      });
}

}  // namespace trajkern::cpu::bindings
