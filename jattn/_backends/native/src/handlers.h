// What the handlers that XLA calls share: the choice of instruction set, types and threads.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "call.h"
#include "xla/ffi/api/ffi.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace ffi = xla::ffi;

namespace jattn {

// The instruction sets that this processor can run, best first.
inline const std::vector<std::string_view>& instruction_sets() {
  static const std::vector<std::string_view> found = [] {
    std::vector<std::string_view> names;
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      names.push_back("avx512");
    }
    if (avx2) names.push_back("avx2");
#endif
#if defined(__aarch64__)
    names.push_back("neon");
#else
    names.push_back("baseline");
#endif
    return names;
  }();
  return found;
}

// The builds of something that is compiled once for each instruction set, for `run_build`.
#if defined(__x86_64__)
#define JATTN_BUILDS(name) avx512::name, avx2::name, baseline::name
#else
#define JATTN_BUILDS(name) baseline::name, baseline::name, baseline::name
#endif

// Calls `use` with the build for the set that is named, or for the best one if none is.
template <class Build, class Use>
ffi::Error run_build(std::string_view name, const Build& for_avx512, const Build& for_avx2,
                     const Build& for_any, Use use) try {
  const auto& able = instruction_sets();
  if (name.empty()) name = able.front();
  if (std::find(able.begin(), able.end(), name) == able.end()) {
    return ffi::Error::InvalidArgument("this processor cannot run " + std::string(name));
  }
  use(name == "avx512" ? for_avx512 : name == "avx2" ? for_avx2 : for_any);
  return ffi::Error::Success();
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jattn's kernel ran out of memory");
}

inline Pool pool_of(ffi::ThreadPool& pool) {
  return {std::max<Index>(1, pool.num_threads()),
          [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
}

inline Type type_of(ffi::DataType type) {
  if (type == ffi::BF16) return Type::BFloat16;
  if (type == ffi::F16) return Type::Float16;
  if (type == ffi::S8) return Type::Int8;
  return type == ffi::PRED ? Type::Bool : Type::Float32;
}

// A large result is often fresh memory, and faulting it in by small pages can cost as much as
// computing it. NumPy gives the same advice for its arrays.
inline void prefer_huge_pages([[maybe_unused]] const ffi::AnyBuffer& result) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(result.untyped_data());
  const uintptr_t begin = (start + kPage - 1) & -kPage,
                  end = (start + result.size_bytes()) & -kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace jattn
