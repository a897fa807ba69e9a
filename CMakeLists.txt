cmake_minimum_required(VERSION 3.24)
project(trajkern LANGUAGES CXX)

if(MSVC)
  message(FATAL_ERROR "The kernels use GCC's vector types, which MSVC lacks. Install MinGW-w64, and set CXX=g++")
endif()

option(TRAJKERN_CUDA "Build the CUDA kernels, if nvcc 11.8 or newer is found" ON)
option(TRAJKERN_PYTHON "Build the Python modules" ON)
option(TRAJKERN_STRICT "Fail on a compiler warning, and on a register spill in a CUDA kernel" OFF)
option(TRAJKERN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(TRAJKERN_TESTS "Build the native tests, and the CUDA kernels over the host emulator" OFF)
set(TRAJKERN_CUDA_ARCHITECTURES "75-real;80-real;90" CACHE STRING "As CMAKE_CUDA_ARCHITECTURES; 90 alone also embeds PTX")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)  # it would inline one instruction set's code into another's
set(CMAKE_COMPILE_WARNING_AS_ERROR ${TRAJKERN_STRICT})
include_directories(csrc)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

if(MINGW)
  add_link_options(-static)  # Python does not look on PATH for the compiler's own DLLs
endif()

if(TRAJKERN_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
  add_compile_options(${sanitizers})
  add_link_options(${sanitizers})
endif()

if(TRAJKERN_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir OUTPUT_VARIABLE pybind11_ROOT
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  find_package(pybind11 CONFIG REQUIRED)
endif()

add_subdirectory(csrc/cpu)
if(TRAJKERN_PYTHON)
  pybind11_add_module(_cpu NO_EXTRAS csrc/bindings/cpu.cpp)
  target_link_libraries(_cpu PRIVATE cpu_kernels)
endif()

set(cuda_sources formula.cu knn.cu linear_surprise.cu mahalanobis.cu roots.cu surprise.cu versions.cu)
list(TRANSFORM cuda_sources PREPEND ${PROJECT_SOURCE_DIR}/csrc/cuda/)

if(TRAJKERN_CUDA AND TRAJKERN_PYTHON)
  include(CheckLanguage)
  if(NOT WIN32)  # where nvcc works only with MSVC
    check_language(CUDA)
  endif()
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
  endif()
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 11.8)
    pybind11_add_module(_cuda NO_EXTRAS csrc/bindings/cuda.cpp ${cuda_sources})
    # The static runtime loads the driver on first use, so the module imports on a machine without one.
    set_target_properties(_cuda PROPERTIES CUDA_ARCHITECTURES "${TRAJKERN_CUDA_ARCHITECTURES}" CUDA_STANDARD 17
                                           CUDA_RUNTIME_LIBRARY Static)
    target_link_libraries(_cuda PRIVATE ${CMAKE_DL_LIBS})
    list(JOIN TRAJKERN_CUDA_ARCHITECTURES "," architectures)
    target_compile_definitions(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CXX>:TRAJKERN_CUDA_ARCHITECTURES="${architectures}">)
    if(TRAJKERN_STRICT)
      target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=-warn-spills,-Werror>)
    endif()
  else()
    message(STATUS "No nvcc 11.8 or newer: CUDA tensors will take the slower fallback")
  endif()
endif()

if(TRAJKERN_TESTS)
  add_subdirectory(tests/native)
endif()
