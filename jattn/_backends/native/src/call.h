// One call of the kernel: its sizes, where its arrays lie, its program, and the threads it may use.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "operations.h"

namespace jattn {

using Index = int64_t;

// A program's arrays are Bool, or any type of 32 bits, which goes by Float32 as it is only copied.
enum class Type { Float32, BFloat16, Float16, Int8, Bool };

// In the order of kernel.py's _OPERANDS. The backward pass finds out's gradient under Out. From
// kNames on come the arrays that the program reads, and then those that it adds gradients to.
// clang-format off
enum Name {
  Q, K, V, KScale, VScale, Runs, Pages, Entry, List, MaskList, Weights, Peak, Total, Out, DTotal,
  DQ, DK, DV, Visits, MapRow, Entropy, TopScores, TopKeys, KeyMass, WeightMap, kNames
};
// clang-format on

// An array on the grid [*batch, kv_heads, group, q_len, k_len], with any features after that.
// Strides are in bytes, and 0 along an axis that is broadcast.
struct Operand {
  char* data = nullptr;
  Type type = Type::Float32;
  Index bytes = 0;
  const Index* outer = nullptr;  // of the batch axes and kv_heads
  Index group = 0, query = 0, key = 0;
};

// a, b and c are the numbers of earlier instructions, and `to` is a register. See operations.h.
struct Instruction {
  Operation operation;
  int32_t to, a, b, c;
};

// What the program computes for a score, in the order of program.py's Stages.
enum Stage {
  Mask,      // whether its key may be read
  Modify,    // what the softmax sees in its place
  Factor,    // what its weight is multiplied by after the softmax
  Gradient,  // its gradient, from that of Modify's result; it may use Modify's values
};

// The instructions [begin, end), of which number `result` gives the stage's value.
struct Routine {
  int32_t begin, end, result;
};

struct Program {
  const Instruction* code;
  const Routine* stages;
  Index length, registers;
  bool has(Stage stage) const { return stages[stage].begin < stages[stage].end; }
};

struct Pool {
  Index threads = 1;
  std::function<void(std::function<void()>)> schedule;
};

struct Call {
  std::vector<Operand> operands;
  Index first_gradient = 0;  // among the operands
  std::vector<Index> outer;  // the sizes of the batch axes and kv_heads
  Index kv_heads = 1;        // their product
  Index group = 1, q_len = 0, k_len = 0, d = 0, dv = 0;
  Index members = 1;  // how many heads of a group share a tile
  Index runs = 1;     // in a row of the plan
  Index page_size = 1;
  // A list names blocks of `list_block` keys. The keys of a List are gathered: the last outer axis
  // then counts blocks of queries, each with its own list, and the last of them may be short. A
  // MaskList is only a mask on ordinary tiles, with a list for every `list_queries` queries.
  Index list_length = 0, list_block = 1, list_queries = 1, last_q_len = 0;
  Index entries = 1;  // along the first axis of K, V and their scales, if there is an Entry
  Index top = 0, map_rows = 0, map_columns = 0, keys_per_column = 0;  // for statistics
  Index index_heads = 0;                                              // for select_keys
  float scale = 1;
  Program program;
  Pool pool;

  const Operand& operator[](Index name) const { return operands[name]; }
  bool has(Name name) const { return operands[name].data != nullptr; }

  // Whether the heads along this outer axis each have their own sums over queries: the gradients of
  // K and V, or statistics.
  bool owns(size_t axis) const {
    const Name sum = has(DK) ? DK : has(KeyMass) ? KeyMass : WeightMap;
    return has(sum) && operands[sum].outer[axis] != 0;
  }

  Index owners() const {
    Index count = 1;
    for (size_t axis = 0; axis < outer.size(); ++axis) count *= owns(axis) ? outer[axis] : 1;
    return count;
  }
};

// Where each operand's data for one key/value head begins.
class Head {
 public:
  // `owner` counts along the axes that `owns` picks out, and `sharer` along the others.
  void seek(const Call& call, Index sharer, Index owner = 0) {
    start_.resize(call.operands.size());
    q_len = call.q_len;
    for (size_t i = 0; i < start_.size(); ++i) start_[i] = call[i].data;
    for (size_t axis = call.outer.size(); axis-- > 0;) {
      Index& rest = call.owns(axis) ? owner : sharer;
      const Index at = rest % call.outer[axis];
      rest /= call.outer[axis];
      if (axis + 1 == call.outer.size() && at + 1 == call.outer[axis]) q_len = call.last_q_len;
      for (size_t i = 0; i < start_.size(); ++i) {
        if (start_[i]) start_[i] += at * call[i].outer[axis];
      }
    }
    if (!call.has(Entry)) return;
    const Index entry = std::clamp<Index>(*get<int32_t>(Entry), 0, call.entries - 1);
    for (Name name : {K, V, KScale, VScale}) {
      if (start_[name]) start_[name] += entry * (call[name].bytes / call.entries);
    }
  }

  template <class T = char>
  T* get(Index name) const {
    return reinterpret_cast<T*>(start_[name]);
  }

  Index q_len = 0;

 private:
  std::vector<char*> start_;
};

// The kernel, built once for each instruction set.
struct Kernel {
  void (*forward)(const Call&);
  void (*backward)(const Call&);
  void (*statistics)(const Call&);
  void (*select_keys)(const Call&);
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
