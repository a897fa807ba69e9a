// Tests the CPU kernels against float64 loops, without Python, so that they can run under sanitizers and under qemu.
// Prints a line for each op on each target that this processor runs. With --list, it only names those targets.
#include "checks.h"
#include "cpu/dispatch.h"

using namespace trajkern::cpu;
using namespace trajkern::cpu::test;

namespace {

bool passes(const char* op, void (*test)(Checkers&)) {
  Checkers checkers;
  for (const Target* target : available_targets()) checkers.emplace_back(*target);
  test(checkers);
  bool passed = true;
  for (const Checker& check : checkers) {
    if (!check.checks) continue;
    std::printf("%s %s %s: %lld checks, worst relative error %.1e\n", check.failures ? "failed" : "passed",
                check.target.name, op, static_cast<long long>(check.checks), check.worst_error);
    passed &= !check.failures;
  }
  std::fflush(stdout);  // a later op may crash
  return passed;
}

}  // namespace

int main(int count, char** arguments) {
  if (count == 2 && !std::strcmp(arguments[1], "--list")) {
    for (const Target* target : available_targets()) std::puts(target->name);
    return 0;
  }
  if (count > 1) {
    std::fprintf(stderr, "usage: %s [--list]\n", arguments[0]);
    return 2;
  }
  bool passed = passes("knn", test_knn);
  passed &= passes("mahalanobis", test_mahalanobis);
  passed &= passes("surprise", test_surprise);
  passed &= passes("surprise-bfloat16", test_surprise_in_bfloat16);
  passed &= passes("linear-surprise", test_linear_surprise);
  passed &= passes("fold-roots", test_fold_roots);
  return !passed;
}
