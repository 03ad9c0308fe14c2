// One call of linear attention. _linear/operands.py describes the arrays, which are contiguous.
#pragma once

#include "call.h"

namespace jattn {

struct Rows {
  char* data = nullptr;
  Type type = Type::Float32;
  Index width = 0, bytes = 0;  // of one row
  char* operator[](Index row) const { return data + row * bytes; }
  explicit operator bool() const { return data != nullptr; }
};

struct LinearTokens {
  Rows q, k, v, log_decay, beta;
};

struct LinearCall {
  Index key_heads = 0;  // of all examples
  Index states = 1;     // for each key head
  Index queries = 1;    // for each state
  Index seq = 0, d_k = 0, d_v = 0;
  LinearTokens tokens, gradients;
  const bool *valid = nullptr, *starts = nullptr;
  Rows output;                   // in the backward pass, its gradient
  float* state = nullptr;        // changed in place; in the backward pass, its gradient
  const float* first = nullptr;  // the first state, in the backward pass
  Index state_pitch = 0;         // from one of a state's rows to the next
  float scale = 1;
  Pool pool;
};

struct LinearKernel {
  void (*forward)(const LinearCall&);
  void (*backward)(const LinearCall&);
};
namespace avx512 {
extern const LinearKernel linear_kernel;
}
namespace avx2 {
extern const LinearKernel linear_kernel;
}
namespace baseline {
extern const LinearKernel linear_kernel;
}

}  // namespace jattn
