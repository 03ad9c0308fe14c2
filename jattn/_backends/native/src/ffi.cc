// What XLA and kernel.py see: one handler for all passes of the softmax kernel.
#include <cstring>

#include "handlers.h"

namespace jattn {
namespace {

// kernel.py has checked the shapes and types, and describes them in two lists of numbers:
//   sizes:  the grid's outer axes, and then the `named` sizes below
//   places: for each argument and result, its name and its strides along the grid
ffi::Error attend(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Span<const int64_t> sizes, ffi::Span<const int64_t> places,
                  ffi::Span<const int32_t> program, float scale, std::string_view instruction_set) {
  Call call;
  Index arrays = 0, registers = 0;  // of the program
  Index* const named[] = {&call.group,
                          &call.q_len,
                          &call.k_len,
                          &call.d,
                          &call.dv,
                          &call.members,
                          &arrays,
                          &registers,
                          &call.runs,
                          &call.page_size,
                          &call.entries,
                          &call.index_heads,
                          &call.list_length,
                          &call.list_block,
                          &call.list_queries,
                          &call.last_q_len,
                          &call.top,
                          &call.map_rows,
                          &call.map_columns,
                          &call.keys_per_column};
  call.outer.assign(sizes.begin(), sizes.end() - std::size(named));
  for (size_t i = 0; i < std::size(named); ++i) *named[i] = sizes[call.outer.size() + i];
  for (Index size : call.outer) call.kv_heads *= size;
  call.first_gradient = kNames + arrays;

  const size_t rank = call.outer.size() + 3;
  const int64_t* place = places.begin();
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
  call.program = {code.data(), stages, static_cast<Index>(code.size()), registers};
  call.scale = scale;
  call.pool = pool_of(pool);
  if (call.kv_heads == 0) return ffi::Error::Success();

  return run_build(instruction_set, JATTN_BUILDS(kernel), [&](const Kernel& kernel) {
    if (call.has(DQ)) kernel.backward(call);
    else if (call.has(MapRow)) kernel.statistics(call);
    else if (call.has(Weights)) kernel.select_keys(call);
    else kernel.forward(call);
  });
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
  const auto& names = jattn::instruction_sets();
  return size_t(index) < names.size() ? names[index].data() : nullptr;
}

// The operations' names in the order of their numbers, each followed by a space.
#define JATTN_ARITHMETIC_WORD(name, type, result) #name " "
#define JATTN_ACCESS_WORD(name) #name " "
extern "C" const char* jattn_operations() {
  return JATTN_ARITHMETIC(JATTN_ARITHMETIC_WORD) JATTN_ACCESS(JATTN_ACCESS_WORD);
}

#pragma GCC visibility pop
