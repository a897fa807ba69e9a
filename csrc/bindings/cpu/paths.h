// Exports the kernels that turn blocks' outputs into a path.
#pragma once

#include <optional>

#include "bindings/cpu/arrays.h"
#include "bindings/cpu/signals.h"
#include "cpu/pooling.h"
#include "cpu/projection.h"
#include "cpu/roots.h"

namespace trajkern::cpu::bindings {

// The positions are the axes whose bits are set, which must be all but the first and one other. It gives nothing for a
// layout that is not dense with the channels either first or last.
inline std::optional<Maps> dense_maps(uint64_t axes, const py::array& array) {
  const int rank = array.ndim();
  const uint64_t kept = rank < 64 ? ((uint64_t{1} << rank) - 1) ^ axes ^ 1 : 0;
  if (rank < 3 || axes & 1 || axes >> rank % 64 || __builtin_popcountll(kept) != 1 || array.size() == 0 ||
      !py::isinstance<py::array_t<float, 0>>(array) || reinterpret_cast<uintptr_t>(array.data()) % alignof(float)) {
    return std::nullopt;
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
    if (dense) return Maps{static_cast<const float*>(array.data()), batch, channels, positions, inner > 1};
  }
  return std::nullopt;
}

// The means, or None for a layout that `dense_maps` refuses.
inline py::object pool_array(const std::string& target, uint64_t axes, const py::array& array, int threads) {
  check_threads(threads);
  const auto maps = dense_maps(axes, array);
  if (!maps) return py::none();
  py::array_t<float> means({maps->batch, maps->channels});
  float* output = means.mutable_data();
  interruptibly([&] { pool(find_target(target), *maps, output, maps->channels, threads); });
  return means;
}

// Writes the means to `width` columns of `buffer`. It gives false for a refused layout, or for means of another shape.
inline bool pool_into(const std::string& target, uint64_t axes, const py::array& array, py::array buffer, int64_t first,
                      int64_t width, int threads) {
  check_threads(threads);
  const int64_t rows = extent(buffer, 0), columns = extent(buffer, 1);
  checked<float>(buffer, {rows, columns});
  if (first < 0 || width < 0 || width > columns - first) throw std::invalid_argument("the means do not fit the buffer");
  const auto maps = dense_maps(axes, array);
  if (!maps || maps->batch != rows || maps->channels != width) return false;
  float* output = static_cast<float*>(buffer.mutable_data()) + first;
  interruptibly([&] { pool(find_target(target), *maps, output, columns, threads); });
  return true;
}

// It gives None unless the states are float32 matrices with as many rows, each of which is dense.
inline py::object fold_arrays(const std::string& target, const py::tuple& arrays, int64_t width, int threads) {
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
  float* output = path.mutable_data();
  interruptibly([&] { fold_roots(find_target(target), states, batch, width, output, threads); });
  return path;
}

inline void bind_paths(py::module_& module) {
  module.def("pool", pool_array);
  module.def("pool_into", pool_into);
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
        interruptibly([&] { op.run(inputs, batch, unit, output, layers * op.columns(), threads); });
      });
}

}  // namespace trajkern::cpu::bindings
