#include "cpu/dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace trajkern::cpu {

// The build defines TRAJKERN_HAS_name for each target that the compiler could make.
extern const Target avx512_bf16, avx512_vnni, avx512_bw, avx2_vnni, avx2, neon_dot, neon_base, portable;

std::vector<const Target*> available_targets() {
  std::vector<const Target*> targets;
#ifdef TRAJKERN_HAS_avx2
  // The builtin also checks that the system saves the wide registers, but older compilers lack the newest names.
  unsigned newest = 0, unused = 0;
  __get_cpuid_count(7, 1, &newest, &unused, &unused, &unused);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  [[maybe_unused]] const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                                           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#ifdef TRAJKERN_HAS_avx512_bf16
  if (has_avx512 && __builtin_cpu_supports("avx512vnni") && newest >> 5 & 1) targets.push_back(&avx512_bf16);
#endif
#ifdef TRAJKERN_HAS_avx512_vnni
  if (has_avx512 && __builtin_cpu_supports("avx512vnni")) targets.push_back(&avx512_vnni);
#endif
#ifdef TRAJKERN_HAS_avx512_bw
  if (has_avx512) targets.push_back(&avx512_bw);
#endif
#ifdef TRAJKERN_HAS_avx2_vnni
  if (has_avx2 && newest >> 4 & 1) targets.push_back(&avx2_vnni);
#endif
  if (has_avx2) targets.push_back(&avx2);
#endif

#if defined(TRAJKERN_HAS_neon_dot) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) targets.push_back(&neon_dot);
#elif defined(TRAJKERN_HAS_neon_dot) && defined(__APPLE__)
  targets.push_back(&neon_dot);
#endif
#ifdef TRAJKERN_HAS_neon_base
  targets.push_back(&neon_base);
#endif
  targets.push_back(&portable);
  return targets;
}

}  // namespace trajkern::cpu
