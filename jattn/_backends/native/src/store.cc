// Puts a cache's new rows in their slots, in place. store.py says why XLA does not do it.
#include <cstdint>
#include <cstring>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

namespace {

// `places` is [..., n]: each new row's index along the cache's first n axes. A row that lies
// outside is dropped. There is at least one new number. The result is the first argument's memory.
ffi::Error store(ffi::AnyBuffer, ffi::AnyBuffer rows, ffi::Buffer<ffi::S32> places,
                 ffi::Result<ffi::AnyBuffer> cache) {
  const int64_t axes = places.dimensions().back(), count = places.element_count() / axes;
  const size_t bytes = rows.size_bytes() / count;
  const auto sizes = cache->dimensions();
  const char* from = static_cast<const char*>(rows.untyped_data());
  char* to = static_cast<char*>(cache->untyped_data());
  for (int64_t i = 0; i < count; ++i) {
    const int32_t* index = places.typed_data() + i * axes;
    int64_t row = 0, axis = 0;
    for (; axis < axes && 0 <= index[axis] && index[axis] < sizes[axis]; ++axis) {
      row = row * sizes[axis] + index[axis];
    }
    if (axis == axes) std::memcpy(to + row * bytes, from + i * bytes, bytes);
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
