// A library that reports FFI version 0.0, which is older than any that XLA accepts.
#include "xla/ffi/api/c_api.h"

extern "C" void JATTN_STAMP() {}

extern "C" XLA_FFI_Error* jattn_attend(XLA_FFI_CallFrame* frame) {
  auto* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, 0};
  metadata->traits = 0;
  return nullptr;
}
