// What XLA and _linear/native.py see of linear attention: one handler for both passes.
#include "handlers.h"
#include "linear_call.h"

namespace jattn {
namespace {

Rows rows_of(const ffi::AnyBuffer& buffer, Index width) {
  const Index bytes = width * ffi::ByteWidth(buffer.element_type());
  return {static_cast<char*>(buffer.untyped_data()), type_of(buffer.element_type()), width, bytes};
}

// native.py has checked the shapes and types, and no axis is empty.
//   sizes:      key_heads, states, queries, seq, d_k, d_v, log_decay's width or 0, and whether
//               there are beta, valid and starts
//   arguments:  q, k, v, those four if given, and the state; backward, also the two cotangents
//   results:    the output, or backward the gradients of q, k, v and the gates; then the memory of
//               the last argument
ffi::Error linear(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Span<const int64_t> sizes, float scale, std::string_view instruction_set) {
  LinearCall call;
  call.key_heads = sizes[0], call.states = sizes[1], call.queries = sizes[2];
  call.seq = sizes[3], call.d_k = sizes[4], call.d_v = call.state_pitch = sizes[5];
  call.scale = scale, call.pool = pool_of(pool);

  size_t taken = 0, given = 0;
  const auto argument = [&] { return *arguments.get<ffi::AnyBuffer>(taken++); };
  const auto result = [&] {
    const ffi::AnyBuffer buffer = **results.get<ffi::AnyBuffer>(given++);
    if (given < results.size()) prefer_huge_pages(buffer);
    return buffer;
  };
  const auto tokens = [&](const auto& next) {
    return LinearTokens{rows_of(next(), call.d_k), rows_of(next(), call.d_k),
                        rows_of(next(), call.d_v), sizes[6] ? rows_of(next(), sizes[6]) : Rows{},
                        sizes[7] ? rows_of(next(), 1) : Rows{}};
  };
  call.tokens = tokens(argument);
  if (sizes[8]) call.valid = static_cast<const bool*>(argument().untyped_data());
  if (sizes[9]) call.starts = static_cast<const bool*>(argument().untyped_data());
  call.first = static_cast<const float*>(argument().untyped_data());
  const bool backward = taken < arguments.size();
  if (backward) call.gradients = tokens(result);
  call.output = rows_of(backward ? argument() : result(), call.d_v);
  call.state = static_cast<float*>(result().untyped_data());

  return run_build(instruction_set, JATTN_BUILDS(linear_kernel), [&](const LinearKernel& kernel) {
    (backward ? kernel.backward : kernel.forward)(call);
  });
}

}  // namespace
}  // namespace jattn

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jattn_linear, jattn::linear,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<ffi::Span<const int64_t>>("sizes")
                                  .Attr<float>("scale")
                                  .Attr<std::string_view>("instruction_set"));

#pragma GCC visibility pop
