// Puts a cache's new rows in their slots, in place. store.py says why XLA does not do it.
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// The cache is [..., heads, capacity, width], its new rows [..., heads, count, width], and their
// slots [..., 1, count]. The capacity and the width may each be several axes. There is at least
// one new number. The result is the first argument's memory.
ffi::Error store(ffi::AnyBuffer, ffi::AnyBuffer rows, ffi::Buffer<ffi::S32> slots,
                 ffi::Result<ffi::AnyBuffer> cache) {
  const int64_t heads = rows.dimensions()[slots.dimensions().size() - 2];
  const int64_t count = slots.dimensions().back();
  const int64_t examples = slots.element_count() / count;
  const size_t bytes = rows.size_bytes() / (examples * heads * count);
  const int64_t capacity = cache->size_bytes() / (examples * heads * bytes);
  const char* from = static_cast<const char*>(rows.untyped_data());
  char* to = static_cast<char*>(cache->untyped_data());
  for (int64_t head = 0; head < examples * heads; ++head, to += capacity * bytes) {
    for (int64_t i = 0; i < count; ++i, from += bytes) {
      const int64_t slot = slots.typed_data()[head / heads * count + i];
      if (0 <= slot && slot < capacity) std::memcpy(to + slot * bytes, from, bytes);
    }
  }
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jattn_store, store,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<ffi::Buffer<ffi::S32>>()
                                  .Ret<ffi::AnyBuffer>());

#pragma GCC visibility pop
