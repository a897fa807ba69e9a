include(CheckCXXCompilerFlag)
find_package(Threads REQUIRED)

# Every rounding is written out, so that a result is the same wherever the compiler inlines its code.
add_compile_options(-ffp-contract=off -fno-math-errno)
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC spills AVX registers with aligned moves, to a stack that it cannot align on Windows (GCC bug 54412).
  add_compile_options(-Wa,-muse-unaligned-vector-move)
endif()
if(TRAJKERN_SANITIZE)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)  # AddressSanitizer misses an index between a vector's size and capacity
endif()

add_library(cpu_kernels STATIC dispatch.cpp formula.cpp knn_bank.cpp knn_candidates.cpp knn_coder.cpp knn_order.cpp
                               knn_scan.cpp linear_surprise.cpp mahalanobis.cpp pooling.cpp projection.cpp roots.cpp
                               surprise.cpp threads.cpp)
target_link_libraries(cpu_kernels PUBLIC Threads::Threads)

# Compiles the inner loops over simd/HEADER.h, if the compiler knows the flags that follow.
function(add_cpu_target name header)
  string(REPLACE "-" "_" symbol ${name})
  if(ARGN)
    list(GET ARGN -1 newest_flag)
    check_cxx_compiler_flag(${newest_flag} compiles_${symbol})
    if(NOT compiles_${symbol})
      return()
    endif()
  endif()
  add_library(${symbol} OBJECT target.cpp)
  target_compile_options(${symbol} PRIVATE ${ARGN})
  target_compile_definitions(${symbol} PRIVATE TRAJKERN_TARGET=${symbol} TRAJKERN_TARGET_NAME="${name}"
                                               TRAJKERN_SIMD_HEADER="cpu/simd/${header}.h")
  target_sources(cpu_kernels PRIVATE $<TARGET_OBJECTS:${symbol}>)
  set_property(SOURCE dispatch.cpp APPEND PROPERTY COMPILE_DEFINITIONS TRAJKERN_HAS_${symbol})
endfunction()

add_cpu_target(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx512 -mfma -mavx512bw -mavx512dq -mavx512vl)
  add_cpu_target(avx2 avx2 -mfma -mavx2)
  add_cpu_target(avx2-vnni avx2 -mfma -mavx2 -mavxvnni)
  add_cpu_target(avx512-bw avx512 ${avx512})
  add_cpu_target(avx512-vnni avx512 ${avx512} -mavx512vnni)
  add_cpu_target(avx512-bf16 avx512 ${avx512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_cpu_target(neon-base neon)
  add_cpu_target(neon-dot neon -march=armv8.2-a+dotprod)
endif()
