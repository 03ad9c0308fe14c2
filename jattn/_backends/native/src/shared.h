// The gradients of the program's arrays. Where tasks would add to the same entries, as for a bias
// that a batch shares, each adds to a copy, and the copies are summed in a fixed order.

class SharedGradients {
 public:
  static constexpr Index kCopiedBytes = 16 << 20, kMostKeyCopies = 8;

  // Into how many runs to cut the owners. Each run needs copies, so large gradients mean fewer
  // runs, and the threads then share the work by parts.
  static Index runs(const Plan& plan, Index owners) {
    const Call& call = plan.call;
    Index bytes = 0;
    for (size_t name = call.first_gradient; name < call.operands.size(); ++name) {
      if (between_owners(call, call[name])) bytes += call[name].bytes;
    }
    return bytes ? std::min({owners, 4 * plan.threads, 1 + kCopiedBytes / bytes}) : owners;
  }

  // A table that is looked up needs a copy for each part too.
  static Index most_parts(const Call& call) {
    Index bytes = 1;
    for (size_t name = call.first_gradient; name < call.operands.size(); ++name) {
      if (between_parts(call, call[name])) bytes += call[name].bytes;
    }
    return 1 + kCopiedBytes / bytes;
  }

  SharedGradients(const Call& call, Index runs, Index parts) : call_(call) {
    for (size_t name = 0; name < call.operands.size(); ++name) {
      const bool listed_keys = call.has(List) && (name == DK || name == DV);
      if (Index(name) < call.first_gradient && !listed_keys) continue;
      const Operand& x = call[name];
      zero(x);
      Copies each{name, between_owners(call, x) ? runs : 1, between_parts(call, x) ? parts : 1, {}};
      each.floats.resize((each.runs * each.parts - 1) * x.bytes / 4);
      copies_.push_back(std::move(each));
    }
  }

  // The first copy is the result itself.
  void lend(Call& arrays, Index run, Index part) {
    for (Copies& each : copies_) {
      const Operand& x = call_[each.name];
      const Index copy = run % each.runs * each.parts + part % each.parts;
      char* const spare = reinterpret_cast<char*>(each.floats.data());
      arrays.operands[each.name].data = copy ? spare + (copy - 1) * x.bytes : x.data;
    }
  }

  void add_up() const {
    for (const Copies& each : copies_) {
      const Operand& x = call_[each.name];
      for (size_t at = 0; at < each.floats.size(); at += x.bytes / 4) {
        write_row(reinterpret_cast<float*>(x.data), &each.floats[at], x.bytes / 4, 1, true);
      }
    }
  }

 private:
  struct Copies {
    size_t name;
    Index runs, parts;
    std::vector<float> floats;
  };

  // The parts of a round differ in both queries and keys, unless the keys are on a list.
  static bool between_parts(const Call& call, const Operand& x) {
    return call.has(List) || (!x.query && !x.key);
  }

  static bool between_owners(const Call& call, const Operand& x) {
    for (size_t axis = 0; axis < call.outer.size(); ++axis) {
      if (call.owns(axis) && !x.outer[axis]) return true;
    }
    return false;
  }

  const Call& call_;
  std::vector<Copies> copies_;
};
