// Exports the kNN kernel.
#pragma once

#include "bindings/cpu/arrays.h"
#include "bindings/cpu/signals.h"
#include "cpu/knn.h"
#include "cpu/knn_order.h"

namespace trajkern::cpu::bindings {

// `parts` is as in trajkern.ops.knn.index: rows, centre, mirror, order, heads, tails, stats, centroids.
inline KnnBank describe_bank(const py::tuple& parts) {
  if (parts.size() != 8) throw std::invalid_argument("a bank has eight parts");
  const auto part = [&](int i) { return array_in(parts, i); };
  const int count = size(part(0), 0, 1, INT32_MAX), width = size(part(0), 1), head = size(part(2), 1, 0, width - 1);
  if (head % kPanel) throw std::invalid_argument("a bank's head must fill whole panels");
  const int64_t panels = ceil_div(count, kPanel);
  const auto codes = [&](int i, int bytes) {
    return reinterpret_cast<Word*>(const_cast<int32_t*>(checked<int32_t>(part(i), {panels, bytes / 4, kPanel})));
  };
  const auto floats = [&](int i, int64_t columns) {
    return const_cast<float*>(checked<float>(part(i), {panels, columns}));
  };
  return {count,
          width,
          head,
          values(part(0), {count, width}),
          values(part(1), {width}),
          checked<float>(part(2), {width, head}),
          checked<int64_t>(part(3), {count}),
          codes(4, head),
          codes(5, Coder::tail_size(width, head)),
          reinterpret_cast<PanelStats*>(floats(6, sizeof(PanelStats) / sizeof(float))),
          floats(7, head + 1)};
}

inline void bind_knn(py::module_& module) {
  module.attr("PANEL") = kPanel;
  module.attr("PANEL_STATS") = sizeof(PanelStats) / sizeof(float);
  module.def("tail_size", [](int width, int head) {
    within(width, 1, kMaxWidth);
    return Coder::tail_size(width, within(head, 0, width - 1));
  });
  module.attr("KEY_WIDTH") = kKeyWidth;
  module.def("order_rows", [](const py::array& keys, int threads) {
    check_threads(threads);
    const int count = size(keys, 0, 1, INT32_MAX);
    const float* input = checked<float>(keys, {count, kKeyWidth});
    py::array_t<int64_t> order(count);
    interruptibly([&] { order_rows(input, count, order.mutable_data(), threads); });
    return order;
  });
  module.def("encode_bank", [](const std::string& target, const py::tuple& parts, int threads) {
    check_threads(threads);
    const KnnBank bank = describe_bank(parts);
    for (int i = 4; i < 8; ++i) py::array(parts[i]).mutable_data();  // raises if it is read-only
    interruptibly([&] { encode_bank(find_target(target), bank, threads); });
  });
  py::class_<Knn>(module, "Knn", py::module_local())
      .def(py::init([](const std::string& target, const py::tuple& parts) {
             return new Knn(find_target(target), describe_bank(parts));
           }),
           py::keep_alive<1, 3>())
      .def(
          "run",
          [](const Knn& op, const py::array& queries, int64_t k, bool kth_only, int threads, float at_most) {
            if (!(at_most >= 0)) throw std::invalid_argument("at_most must not be negative or NaN");
            if (k < 1 || k > op.bank().count) throw std::invalid_argument("k must be between 1 and the bank's size");
            check_threads(threads);
            const int64_t count = extent(queries, 0);
            const Values input = values(queries, {count, op.bank().width});
            py::array_t<float> distances({count, kth_only ? 1 : k});
            py::array_t<int64_t> indices({count, kth_only ? 0 : k});
            const KnnSearch search{
                input, count, k, distances.mutable_data(), kth_only ? nullptr : indices.mutable_data(), at_most};
            interruptibly([&] { op.run(search, threads); });
            return py::make_tuple(distances, indices);
          },
          py::arg("queries"), py::arg("k"), py::arg("kth_only"), py::arg("threads"), py::arg("at_most") = kInfinity);
}

}  // namespace trajkern::cpu::bindings
