// One call of the kernel: its sizes, where its arrays lie, and the threads it may use.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

namespace jattn {

using Index = int64_t;

enum class Type { Float32, BFloat16, Float16 };  // of q, k and v

// In the order of kernel.py's _OPERANDS. The backward pass finds out's gradient under Out.
enum Name {
  Q,
  K,
  V,
  First,
  Last,
  KeyPosition,
  QSegment,
  KSegment,
  Allowed,
  Bias,
  Cap,
  Peak,
  Total,
  Out,
  DTotal,
  DQ,
  DK,
  DV,
  kNames
};

// An array [*batch, kv_heads, group, rows, columns], which may lack the last axes.
// Strides are in bytes, and 0 along an axis that is broadcast.
struct Operand {
  char* data = nullptr;
  Type type = Type::Float32;
  Index bytes = 0;
  std::vector<Index> outer;  // of the batch axes and kv_heads
  Index group = 0, row = 0, column = 0;
};

struct Pool {
  Index threads = 1;
  std::function<void(std::function<void()>)> schedule;
};

struct Call {
  std::array<Operand, kNames> operands;
  std::vector<Index> outer;  // the sizes of the batch axes and kv_heads
  Index kv_heads = 1;        // their product
  Index group = 1, q_len = 0, k_len = 0, d = 0, dv = 0;
  float scale = 1;
  Pool pool;

  const Operand& operator[](Name name) const { return operands[name]; }
  bool has(Name name) const { return operands[name].data != nullptr; }
};

// Where each operand's data for one head begins.
class Head {
 public:
  void seek(const Call& call, Index kv_head, Index member) {
    for (int i = 0; i < kNames; ++i) {
      start_[i] = call.operands[i].data + member * call.operands[i].group;
    }
    for (size_t axis = call.outer.size(); axis-- > 0 && kv_head > 0;) {
      const Index at = kv_head % call.outer[axis];
      kv_head /= call.outer[axis];
      for (int i = 0; i < kNames; ++i) {
        if (start_[i]) start_[i] += at * call.operands[i].outer[axis];
      }
    }
  }

  template <class T = char>
  T* get(Name name) const {
    return reinterpret_cast<T*>(start_[name]);
  }

 private:
  std::array<char*, kNames> start_;
};

// The kernel, built once for each instruction set.
struct Kernel {
  void (*forward)(const Call&);
  void (*backward)(const Call&);
};
namespace avx512 {
extern const Kernel kernel;
}
namespace avx2 {
extern const Kernel kernel;
}
namespace baseline {
extern const Kernel kernel;
}

}  // namespace jattn
