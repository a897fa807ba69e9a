add_executable(cpu_tests cpu/bank.cpp cpu/data.cpp cpu/knn_test.cpp cpu/linear_surprise_test.cpp
                         cpu/mahalanobis_test.cpp cpu/main.cpp cpu/surprise_test.cpp)
target_link_libraries(cpu_tests PRIVATE cpu_kernels)
target_compile_options(cpu_tests PRIVATE -O1)  # quicker to build; the kernels keep their own flags
# Nearly every file includes these.
target_precompile_headers(cpu_kernels PRIVATE <algorithm> <cmath> <numeric> <stdexcept> <string> <vector>)
set_target_properties(cpu_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(TRAJKERN_PYTHON)
  target_compile_options(_cpu PRIVATE -O0)  # the binding alone, which pybind11 makes slow to optimise

  # The product's kernel, launcher and binding sources, compiled as C++ against the emulator's headers.
  set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -Wno-unknown-pragmas)
  # Sanitizers cannot follow a switch of stacks.
  set(emulator_sources emulator/scheduler.cpp emulator/tensor_core.cpp)
  set_source_files_properties(${emulator_sources} PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all;-fcf-protection=none")
  # The binding only passes addresses on, and would take most of the build's time.
  set(binding ${PROJECT_SOURCE_DIR}/csrc/bindings/cuda.cpp)
  set_source_files_properties(${binding} PROPERTIES COMPILE_OPTIONS "-O0;-g0;-fno-sanitize=all")
  pybind11_add_module(emulated_cuda NO_EXTRAS ${binding} ${cuda_sources} ${emulator_sources})
  target_include_directories(emulated_cuda BEFORE PRIVATE emulator)
  target_compile_options(emulated_cuda PRIVATE -fno-strict-aliasing)
  target_compile_definitions(emulated_cuda PRIVATE TRAJKERN_CUDA_ARCHITECTURES="emulated")
  set_target_properties(emulated_cuda PROPERTIES OUTPUT_NAME _cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endif()
