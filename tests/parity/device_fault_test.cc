// A kernel that traps spoils its process's CUDA context for good. The engine must then fail its
// requests with the reason, and not hang. It runs in a process of its own, to spare the other
// tests.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>

#include "tests/parity/seeded_model.h"

namespace nibble::parity {
namespace {

// Through the driver, which compiles PTX itself, so that this file needs no CUDA toolkit.
template <typename... Arguments>
void CallDriver(const char* name, Arguments... arguments) {
  void* const function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (function != nullptr && reinterpret_cast<int (*)(Arguments...)>(function)(arguments...) == 0) {
    return;
  }
  std::fprintf(stderr, "%s failed\n", name);
  std::_Exit(2);
}

void LaunchTrappingKernel() {
  constexpr const char* kPtx =
      ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry fail() { trap; }\n";
  void* context = nullptr;
  void* module = nullptr;
  void* kernel = nullptr;
  void* const none = nullptr;
  CallDriver("cuDevicePrimaryCtxRetain", &context, 0);
  CallDriver("cuCtxSetCurrent", context);
  CallDriver("cuModuleLoadData", &module, kPtx);
  CallDriver("cuModuleGetFunction", &kernel, module, "fail");
  CallDriver("cuLaunchKernel", kernel, 1U, 1U, 1U, 1U, 1U, 1U, 0U, none, none, none);
}

// Prints the error of the request that meets the fault, and exits with 1 if the engine reports it.
[[noreturn]] void ServeThroughAFault(const Target& target) {
  const SeededModel model(target, SeededCase{"qwen2", "none"});
  Engine engine = StartEngine(model.program, model.options);
  const Request request = SteeredRequest(model.reference.tokens, 10, 200);
  RunAll(engine, {request});
  LaunchTrappingKernel();
  try {
    for (int i = 0; i < 10; ++i) RunAll(engine, {request});
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
  }
  std::_Exit(engine.stats().failure ? 1 : 0);
}

TEST(DeviceFaultDeathTest, AKernelThatTrapsFailsTheEngine) {
  const Target target = AllTargets().at(1);
  if (const auto reason = target.WhyNot()) GTEST_SKIP() << *reason;
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A CUDA context does not survive a fork.
  EXPECT_EXIT(ServeThroughAFault(target), testing::ExitedWithCode(1), "the engine failed: ");
}

}  // namespace
}  // namespace nibble::parity
