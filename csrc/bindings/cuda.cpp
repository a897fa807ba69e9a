// Exports the CUDA launchers. Device memory arrives as addresses, which trajkern.ops has checked and keeps alive.
#include <pybind11/pybind11.h>

#include "cuda/launchers.h"

namespace py = pybind11;
using namespace trajkern::cuda;

namespace {

using Address = uintptr_t;

template <class T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.attr("ARCHITECTURES") = TRAJKERN_CUDA_ARCHITECTURES;
  module.attr("TOOLKIT_VERSION") = toolkit_version();
  module.def("driver_version", driver_version);
  module.attr("SLICE_BYTES") = kSliceBytes;
  module.attr("TILE_COUNT") = kFusedTileCount;
  module.attr("FILTER_TILE_COUNT") = kFilterTileCount;
  module.attr("CHOOSE_TILE") = kChooseTile;
  module.attr("MAX_KNN_WIDTH") = kMaxKnnWidth;
  // A launch blocks when the stream's queue is full.
  const py::call_guard<py::gil_scoped_release> release_gil;

  module.def("formula_workspace_bytes", formula_workspace_bytes);
  // Four numbers describe each array: its address, rows, pitch and type.
  module.def("run_formula", [](int device, Address code, int length, Address constants, int scratch_size, int64_t batch,
                               Address workspace, Address stream, const py::args& described) {
    if (described.size() > 4 * kMaxFormulaArrays) throw std::invalid_argument("a formula has too many arrays");
    FormulaArrays arrays{};
    for (size_t i = 0; i < described.size(); i += 4) {
      arrays.each[i / 4] = {at(described[i].cast<Address>()), described[i + 1].cast<int64_t>(),
                            described[i + 2].cast<int64_t>(), described[i + 3].cast<int>()};
    }
    py::gil_scoped_release release;
    run_formula(device, {at<trajkern::formula::Instruction>(code), length, at<double>(constants), scratch_size}, arrays,
                batch, at(workspace), at(stream));
  });

  // Four numbers describe each state: its address, pitch and columns, and how many of those the path keeps.
  module.def("fold_roots", [](int device, int64_t batch, Address path, Address stream, const py::args& described) {
    std::vector<RootState> states;
    int64_t path_width = 0;
    for (size_t i = 0; i < described.size(); i += 4) {
      states.push_back({at<float>(described[i].cast<Address>()), described[i + 1].cast<int64_t>(),
                        described[i + 2].cast<int>(), described[i + 3].cast<int>(), path_width});
      path_width += states.back().kept;
    }
    py::gil_scoped_release release;
    fold_roots(device, states.data(), states.size(), batch, at<float>(path), path_width, at(stream));
  });

  py::class_<Surprise>(module, "Surprise", py::module_local())
      .def(py::init([](int device, int classes, int layers, int width, int hidden, Address routes, bool wide,
                       Address w1, Address bias1, Address w2, Address b2, Address scale) {
        return Surprise(device, {classes,
                                 layers,
                                 width,
                                 hidden,
                                 {at(routes), wide},
                                 at<float>(w1),
                                 at<float>(bias1),
                                 at<float>(w2),
                                 at<float>(b2),
                                 at<float>(scale)});
      }))
      .def("workspace_bytes", &Surprise::workspace_bytes)
      .def(
          "run",
          [](const Surprise& op, Address states, bool wide, Address classes, int64_t batch, Address terms,
             Address workspace, int tile, Address stream) {
            op.run({at(states), wide}, at<int64_t>(classes), batch, at<float>(terms), at(workspace), tile, at(stream));
          },
          release_gil)
      .def("max_batch", &Surprise::max_batch)
      .def(
          "subtract",
          [](const Surprise& op, Address states, bool wide, Address classes, int batch, Address residuals,
             Address stream) {
            op.subtract({at(states), wide}, at<int64_t>(classes), batch, at<float>(residuals), at(stream));
          },
          release_gil)
      .def(
          "activate",
          [](const Surprise& op, int batch, Address hidden, Address stream) {
            op.activate(batch, at<float>(hidden), at(stream));
          },
          release_gil)
      .def(
          "add_errors",
          [](const Surprise& op, int batch, Address residuals, Address products, Address terms, Address stream) {
            op.add_errors(batch, at<float>(residuals), at<float>(products), at<float>(terms), at(stream));
          },
          release_gil);

  py::class_<LinearSurprise>(module, "LinearSurprise", py::module_local())
      .def(py::init([](int device, int classes, int layers, int widest, int64_t width, int64_t padded_width, bool wide,
                       Address routes, Address blocks, Address weights, Address scale) {
        return LinearSurprise(device, {classes,
                                       layers,
                                       widest,
                                       width,
                                       padded_width,
                                       {at(routes), wide},
                                       at<PathBlock>(blocks),
                                       at<float>(weights),
                                       at<float>(scale)});
      }))
      .def("workspace_bytes", &LinearSurprise::workspace_bytes)
      .def(
          "run",
          [](const LinearSurprise& op, Address paths, bool wide, Address classes, int64_t batch, Address terms,
             Address workspace, int tile, Address stream) {
            op.run({at(paths), wide}, at<int64_t>(classes), batch, at<float>(terms), at(workspace), tile, at(stream));
          },
          release_gil);

  py::class_<Mahalanobis>(module, "Mahalanobis", py::module_local())
      .def(py::init([](int device, int classes, int width, int rank, int background_rank, Address means, bool wide,
                       Address centre, Address exact_weights, Address exact_offsets, Address weights, Address offsets,
                       Address weight_norms, Address factor, Address background_factor, Address whitened_means,
                       Address column_norms, Address exact_factor, Address exact_background, Address background_norms) {
        return Mahalanobis(device, {classes,
                                    width,
                                    rank,
                                    background_rank,
                                    {at(means), wide},
                                    at<double>(centre),
                                    at<double>(exact_weights),
                                    at<double>(exact_offsets),
                                    at<float>(weights),
                                    at<float>(offsets),
                                    at<float>(weight_norms),
                                    at<float>(factor),
                                    at<float>(background_factor),
                                    at<float>(whitened_means),
                                    at<float>(column_norms),
                                    {at<double>(exact_factor), at<float>(column_norms)},
                                    {at<double>(exact_background), at<float>(background_norms)}});
      }))
      .def("workspace_bytes", &Mahalanobis::workspace_bytes)
      .def(
          "run",
          [](const Mahalanobis& op, Address x, bool wide, int64_t batch, Address distances, Address classes,
             Address background, Address workspace, int tile, Address stream) {
            op.run({at(x), wide}, batch, at<float>(distances), at<int64_t>(classes), at<float>(background),
                   at(workspace), tile, at(stream));
          },
          release_gil)
      .def("max_small_batch", &Mahalanobis::max_small_batch)
      .def(
          "run_small",
          [](const Mahalanobis& op, Address x, bool wide, int batch, Address distances, Address classes,
             Address background, Address workspace, Address stream) {
            op.run_small({at(x), wide}, batch, at<float>(distances), at<int64_t>(classes), at<float>(background),
                         at(workspace), at(stream));
          },
          release_gil);

  py::class_<Knn>(module, "Knn", py::module_local())
      .def(py::init([](int device, int64_t count, int width, Address rows, bool wide, Address centre, Address codes,
                       Address stats, Address stream) {
        return Knn(device,
                   {count,
                    width,
                    {at(rows), wide},
                    {at(centre), wide},
                    at<int8_t>(codes),
                    at<trajkern::CodeStats<float>>(stats)},
                   at(stream));
      }))
      .def("workspace_bytes", &Knn::workspace_bytes)
      .def(
          "run",
          [](const Knn& op, Address queries, bool wide, int count, int k, int capacity, int first_segment, int growth,
             int tile, Address overflows, Address distances, Address indices, float at_most, Address workspace,
             Address stream) {
            op.run({{at(queries), wide},
                    count,
                    k,
                    capacity,
                    first_segment,
                    growth,
                    tile,
                    at<unsigned>(overflows),
                    at<float>(distances),
                    at<int64_t>(indices),
                    at_most},
                   at(workspace), at(stream));
          },
          release_gil);
}
