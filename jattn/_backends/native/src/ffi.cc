// What XLA and kernel.py see: one handler for both passes, and the choice of instruction set.
#include <string>
#include <string_view>

#include "call.h"
#include "xla/ffi/api/ffi.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace ffi = xla::ffi;

namespace jattn {
namespace {

struct Build {
  std::string_view name;
  const Kernel* kernel;
};

// The builds that this processor can run, best first.
const std::vector<Build>& builds() {
  static const std::vector<Build> found = [] {
    std::vector<Build> list;
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      list.push_back({"avx512", &avx512::kernel});
    }
    if (avx2) list.push_back({"avx2", &avx2::kernel});
#endif
#if defined(__aarch64__)
    list.push_back({"neon", &baseline::kernel});
#else
    list.push_back({"baseline", &baseline::kernel});
#endif
    return list;
  }();
  return found;
}

Type type_of(ffi::DataType type) {
  return type == ffi::BF16 ? Type::BFloat16 : type == ffi::F16 ? Type::Float16 : Type::Float32;
}

Operand operand(const ffi::AnyBuffer& buffer, size_t leading) {
  const auto sizes = buffer.dimensions();
  std::vector<Index> strides(leading + 2);
  Index bytes = ffi::ByteWidth(buffer.element_type());
  for (size_t axis = sizes.size(); axis-- > 0; bytes *= sizes[axis]) {
    strides[axis] = sizes[axis] == 1 ? 0 : bytes;
  }
  const Index group = strides[leading - 1], row = strides[leading], column = strides[leading + 1];
  strides.resize(leading - 1);
  return {static_cast<char*>(buffer.untyped_data()),
          type_of(buffer.element_type()),
          bytes,
          std::move(strides),
          group,
          row,
          column};
}

// A large result is often fresh memory, and faulting it in by small pages can cost as much as
// computing it. NumPy gives the same advice for its arrays.
void prefer_huge_pages([[maybe_unused]] const ffi::AnyBuffer& result) {
#if defined(MADV_HUGEPAGE)
  constexpr uintptr_t kPage = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(result.untyped_data());
  const uintptr_t begin = (start + kPage - 1) & -kPage,
                  end = (start + result.size_bytes()) & -kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// Bit n of `present` says whether operand n is among the arguments and results, which come in the
// order of their names. kernel.py has checked their shapes and types.
ffi::Error attend(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  int64_t present, float scale, std::string_view instruction_set) try {
  std::vector<ffi::AnyBuffer> buffers;
  for (size_t i = 0; i < arguments.size(); ++i)
    buffers.push_back(*arguments.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) {
    prefer_huge_pages(buffers.emplace_back(**results.get<ffi::AnyBuffer>(i)));
  }
  const bool backward = present >> DQ & 1;
  const auto full = buffers[buffers.size() - (backward ? 3 : 1)].dimensions();  // dq or out
  const size_t leading = full.size() - 2;

  Call call;
  for (int name = 0, next = 0; name < kNames; ++name) {
    if (present >> name & 1) call.operands[name] = operand(buffers[next++], leading);
  }
  call.outer.assign(full.begin(), full.begin() + leading - 1);
  for (Index size : call.outer) call.kv_heads *= size;
  call.group = full[leading - 1];
  call.q_len = full[leading];
  call.k_len = buffers[K].dimensions()[leading];
  call.d = buffers[K].dimensions().back();
  call.dv = buffers[V].dimensions().back();
  call.scale = scale;
  call.pool = {std::max<Index>(1, pool.num_threads()),
               [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  if (call.kv_heads == 0) return ffi::Error::Success();

  for (const Build& build : builds()) {
    if (!instruction_set.empty() && instruction_set != build.name) continue;
    (backward ? build.kernel->backward : build.kernel->forward)(call);
    return ffi::Error::Success();
  }
  return ffi::Error::InvalidArgument("this processor cannot run " + std::string(instruction_set));
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jattn's kernel ran out of memory");
}

}  // namespace
}  // namespace jattn

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jattn_attend, jattn::attend,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<int64_t>("present")
                                  .Attr<float>("scale")
                                  .Attr<std::string_view>("instruction_set"));

// The name of the index-th best instruction set here, or null.
extern "C" const char* jattn_instruction_set(int index) {
  return size_t(index) < jattn::builds().size() ? jattn::builds()[index].name.data() : nullptr;
}

extern "C" const char* jattn_jaxlib_version() { return JATTN_JAXLIB_VERSION; }

#pragma GCC visibility pop
