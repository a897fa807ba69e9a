// Exports the CPU kernels. Every array's dtype and shape is checked here, so that no call can read out of bounds.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "cpu/dispatch.h"
#include "cpu/linear_surprise.h"
#include "cpu/mahalanobis.h"
#include "cpu/pooling.h"
#include "cpu/projection.h"
#include "cpu/roots.h"
#include "cpu/surprise.h"

namespace py = pybind11;
using namespace trajkern;
using namespace trajkern::cpu;

namespace {

using Shape = std::initializer_list<int64_t>;

// Keeps every index along one row within 32 bits, and a query's codes wider than one bit.
constexpr int64_t kMaxWidth = 1 << 22;
// More than any machine can start, and few enough that multiples of it fit 32 bits.
constexpr int kMaxThreads = 1 << 16;

template <class T>
const T* checked(const py::array& array, Shape shape) {
  if (!py::isinstance<py::array_t<T, py::array::c_style>>(array) ||
      reinterpret_cast<uintptr_t>(array.data()) % alignof(T) ||
      !std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim())) {
    throw std::invalid_argument("an array has the wrong dtype, shape or layout for this kernel");
  }
  return static_cast<const T*>(array.data());
}

Values values(const py::array& array, Shape shape) {
  if (array.itemsize() == sizeof(double)) return {checked<double>(array, shape), true};
  return {checked<float>(array, shape), false};
}

int64_t extent(const py::array& array, int axis) {
  if (axis >= array.ndim()) throw std::invalid_argument("an array has too few axes for this kernel");
  return array.shape(axis);
}

int within(int64_t size, int64_t least, int64_t most) {
  if (size < least || size > most) {
    throw std::invalid_argument("a size of " + std::to_string(size) + " is outside the kernel's range, " +
                                std::to_string(least) + " to " + std::to_string(most));
  }
  return size;
}

int size(const py::array& array, int axis, int64_t least = 1, int64_t most = kMaxWidth) {
  return within(extent(array, axis), least, most);
}

void check_threads(int threads) {
  if (threads > kMaxThreads) throw std::invalid_argument("a kernel cannot use " + std::to_string(threads) + " threads");
}

// Never a converted copy, which would not outlive the call.
py::array array_in(const py::tuple& arrays, size_t i) {
  if (!py::isinstance<py::array>(arrays[i])) throw std::invalid_argument("a kernel's inputs must be arrays");
  return arrays[i];
}

const Target& find_target(const std::string& name) {
  for (const Target* target : available_targets()) {
    if (name == target->name) return *target;
  }
  throw std::invalid_argument("this processor or this build has no " + name);
}

// `parts` is as in trajkern.ops.knn_index: rows, centre, mirror, order, heads, tails, stats, centroids.
KnnBank describe_bank(const py::tuple& parts) {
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

void bind_knn(py::module_& module) {
  module.attr("PANEL") = kPanel;
  module.attr("PANEL_STATS") = sizeof(PanelStats) / sizeof(float);
  module.def("tail_size", [](int width, int head) {
    within(width, 1, kMaxWidth);
    return Coder::tail_size(width, within(head, 0, width - 1));
  });
  module.def("encode_bank", [](const std::string& target, const py::tuple& parts, int threads) {
    check_threads(threads);
    const KnnBank bank = describe_bank(parts);
    for (int i = 4; i < 8; ++i) py::array(parts[i]).mutable_data();  // raises if it is read-only
    py::gil_scoped_release release;
    encode_bank(find_target(target), bank, threads);
  });
  py::class_<Knn>(module, "Knn", py::module_local())
      .def(py::init([](const std::string& target, const py::tuple& parts) {
             return new Knn(find_target(target), describe_bank(parts));
           }),
           py::keep_alive<1, 3>())
      .def("run", [](const Knn& op, const py::array& queries, int64_t k, bool kth_only, int threads) {
        if (k < 1 || k > op.bank().count) throw std::invalid_argument("k must be between 1 and the bank's size");
        check_threads(threads);
        const int64_t count = extent(queries, 0);
        const Values input = values(queries, {count, op.bank().width});
        py::array_t<float> distances({count, kth_only ? 1 : k});
        py::array_t<int64_t> indices({count, kth_only ? 0 : k});
        const KnnSearch search{input, count, k, distances.mutable_data(), kth_only ? nullptr : indices.mutable_data()};
        {
          py::gil_scoped_release release;
          op.run(search, threads);
        }
        return py::make_tuple(distances, indices);
      });
}

void bind_mahalanobis(py::module_& module) {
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

void bind_surprise(py::module_& module) {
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
        {
          py::gil_scoped_release release;
          op.run(input, labels, batch, terms.mutable_data(), threads);
        }
        return terms;
      });
}

void bind_linear_surprise(py::module_& module) {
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
        {
          py::gil_scoped_release release;
          op.run(input, labels, batch, terms.mutable_data(), threads);
        }
        return terms;
      });
}

// The mean over the axes whose bits are set, which must be all but the first and one other. It gives None for a layout
// that is not dense with the channels either first or last.
py::object pool_array(const std::string& target, uint64_t axes, const py::array& array, int threads) {
  check_threads(threads);
  const int rank = array.ndim();
  const uint64_t kept = rank < 64 ? ((uint64_t{1} << rank) - 1) ^ axes ^ 1 : 0;
  if (rank < 3 || axes & 1 || axes >> rank % 64 || __builtin_popcountll(kept) != 1 || array.size() == 0 ||
      !py::isinstance<py::array_t<float, 0>>(array) || reinterpret_cast<uintptr_t>(array.data()) % alignof(float)) {
    return py::none();
  }
  const int channel_axis = __builtin_ctzll(kept);
  const int64_t batch = array.shape(0), channels = array.shape(channel_axis),
                positions = array.size() / (batch * channels);
  const auto has_stride = [&](int axis, int64_t stride) {
    return array.shape(axis) == 1 || array.strides(axis) == 4 * stride;
  };
  for (const int64_t inner : {int64_t{1}, channels}) {
    bool dense = channels <= kMaxWidth && has_stride(0, channels * positions) &&
                 has_stride(channel_axis, inner == 1 ? positions : 1);
    int64_t stride = inner;
    for (int axis = rank - 1; axis > 0; --axis) {
      if (axis != channel_axis) dense &= has_stride(axis, stride), stride *= array.shape(axis);
    }
    if (!dense) continue;
    py::array_t<float> means({batch, channels});
    {
      py::gil_scoped_release release;
      pool(find_target(target), static_cast<const float*>(array.data()), batch * channels / inner, positions, inner,
           means.mutable_data(), threads);
    }
    return means;
  }
  return py::none();
}

// It gives None unless the states are float32 matrices with as many rows, each of which is dense.
py::object fold_arrays(const std::string& target, const py::tuple& arrays, int64_t width, int threads) {
  check_threads(threads);
  if (arrays.empty() || width < 1) return py::none();
  std::vector<State> states;
  int64_t batch = 0;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const py::array array = array_in(arrays, i);
    if (array.ndim() != 2 || !py::isinstance<py::array_t<float, 0>>(array)) return py::none();
    if (i == 0) batch = array.shape(0);
    const int64_t columns = array.shape(1);
    if (array.shape(0) != batch || columns < 1 || columns > kMaxWidth || (columns > 1 && array.strides(1) != 4) ||
        array.strides(0) % 4 || reinterpret_cast<uintptr_t>(array.data()) % alignof(float)) {
      return py::none();
    }
    states.push_back({static_cast<const float*>(array.data()), array.strides(0) / 4, static_cast<int>(columns)});
  }
  width = lesser(width, kMaxWidth);
  py::array_t<float> path({batch, folded_width(states, width)});
  {
    py::gil_scoped_release release;
    fold_roots(find_target(target), states, batch, width, path.mutable_data(), threads);
  }
  return path;
}

void bind_paths(py::module_& module) {
  module.def("pool", pool_array);
  module.def("fold_roots", fold_arrays);
  py::class_<Projection>(module, "Projection", py::module_local())
      .def(py::init([](const std::string& target, const py::array& matrix) {
        const int width = size(matrix, 0), columns = size(matrix, 1);
        return new Projection(find_target(target), checked<float>(matrix, {width, columns}), width, columns);
      }))
      .def("run", [](const Projection& op, const py::tuple& states, bool unit, py::array path, int first, int threads) {
        check_threads(threads);
        const int64_t batch = extent(path, 0), layers = extent(path, 1);
        checked<float>(path, {batch, layers, op.columns()});
        if (first < 0 || first + static_cast<int64_t>(states.size()) > layers) {
          throw std::invalid_argument("the states do not fit the path");
        }
        std::vector<const float*> inputs;
        for (size_t i = 0; i < states.size(); ++i)
          inputs.push_back(checked<float>(array_in(states, i), {batch, op.width()}));
        float* output = static_cast<float*>(path.mutable_data()) + int64_t{first} * op.columns();
        py::gil_scoped_release release;
        op.run(inputs, batch, unit, output, layers * op.columns(), threads);
      });
}

}  // namespace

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
}
