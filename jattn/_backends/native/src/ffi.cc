// What XLA and kernel.py see: one handler for all passes, and the choice of instruction set.
#include <algorithm>
#include <cstring>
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
  if (type == ffi::BF16) return Type::BFloat16;
  if (type == ffi::F16) return Type::Float16;
  if (type == ffi::S8) return Type::Int8;
  return type == ffi::PRED ? Type::Bool : Type::Float32;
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

// kernel.py has checked the shapes and types, and describes them in two lists of numbers:
//   sizes:  the grid, then d, dv, members, the program's arrays, its registers, the runs in a row
//           of the plan, the size of a page, the length and block size of a list of keys, and for
//           statistics `top`, the map's rows and columns, and the keys in a column; then
//           the number of entries
//   places: for each argument and result, its name and its strides along the grid
ffi::Error attend(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Span<const int64_t> sizes, ffi::Span<const int64_t> places,
                  ffi::Span<const int32_t> program, float scale,
                  std::string_view instruction_set) try {
  Call call;
  const size_t rank = sizes.size() - 14;
  const int64_t *grid = sizes.begin() + rank - 3, *place = places.begin();
  call.outer.assign(sizes.begin(), grid);
  for (Index size : call.outer) call.kv_heads *= size;
  call.group = grid[0], call.q_len = grid[1], call.k_len = grid[2];
  call.d = grid[3], call.dv = grid[4], call.members = grid[5];
  call.runs = grid[8], call.page_size = grid[9];
  call.list_length = grid[10], call.list_block = grid[11];
  call.top = grid[12], call.map_rows = grid[13], call.map_columns = grid[14];
  call.keys_per_column = grid[15], call.entries = grid[16];
  call.first_gradient = kNames + grid[6];

  call.operands.resize(call.first_gradient);
  for (size_t i = 0; i < arguments.size() + results.size(); ++i, place += 1 + rank) {
    const bool given = i < arguments.size();
    const ffi::AnyBuffer buffer = given ? *arguments.get<ffi::AnyBuffer>(i)
                                        : **results.get<ffi::AnyBuffer>(i - arguments.size());
    if (!given) prefer_huge_pages(buffer);
    call.operands.resize(std::max<size_t>(call.operands.size(), place[0] + 1));
    call.operands[place[0]] = {static_cast<char*>(buffer.untyped_data()),
                               type_of(buffer.element_type()),
                               static_cast<Index>(buffer.size_bytes()),
                               place + 1,
                               place[rank - 2],
                               place[rank - 1],
                               place[rank]};
  }

  Routine stages[Gradient + 1];
  std::vector<Instruction> code((4 * program.size() - sizeof stages) / sizeof(Instruction));
  std::memcpy(stages, program.begin(), sizeof stages);
  std::copy_n(reinterpret_cast<const char*>(program.begin()) + sizeof stages,
              code.size() * sizeof(Instruction), reinterpret_cast<char*>(code.data()));
  call.program = {code.data(), stages, static_cast<Index>(code.size()), grid[7]};
  call.scale = scale;
  call.pool = {std::max<Index>(1, pool.num_threads()),
               [&pool](std::function<void()> task) { pool.Schedule(std::move(task)); }};
  if (call.kv_heads == 0) return ffi::Error::Success();

  for (const Build& build : builds()) {
    if (!instruction_set.empty() && instruction_set != build.name) continue;
    const auto& [forward, backward, statistics] = *build.kernel;
    (call.has(DQ) ? backward : call.has(MapRow) ? statistics : forward)(call);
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
                                  .Attr<ffi::Span<const int64_t>>("sizes")
                                  .Attr<ffi::Span<const int64_t>>("places")
                                  .Attr<ffi::Span<const int32_t>>("program")
                                  .Attr<float>("scale")
                                  .Attr<std::string_view>("instruction_set"));

// The name of the index-th best instruction set here, or null.
extern "C" const char* jattn_instruction_set(int index) {
  return size_t(index) < jattn::builds().size() ? jattn::builds()[index].name.data() : nullptr;
}

// The operations' names in the order of their numbers, each followed by a space.
#define JATTN_ARITHMETIC_WORD(name, type, result) #name " "
#define JATTN_ACCESS_WORD(name) #name " "
extern "C" const char* jattn_operations() {
  return JATTN_ARITHMETIC(JATTN_ARITHMETIC_WORD) JATTN_ACCESS(JATTN_ACCESS_WORD);
}

#pragma GCC visibility pop
