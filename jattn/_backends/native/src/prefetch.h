// Rows that will be needed soon. Products fetch them a few at a time while they compute.

// Into the second-level cache. The address need not be valid.
JATTN_INLINE void prefetch(const char* from, Index offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + offset), 0,
                     2);
}

struct Stream {
  const char* start = nullptr;
  Index rows = 0, stride = 0, bytes = 0;
  const int32_t* which = nullptr;  // the rows' numbers, unless they count from 0
  Index done = 0;

  // False if no row was left.
  JATTN_INLINE bool step() {
    if (done == rows) return false;
    const char* row = start + (which ? which[done] : done) * stride;
    ++done;
    for (Index at = 0; at < bytes; at += 64) prefetch(row, at);
    return true;
  }
};

class Prefetcher {
 public:
  // The next tile of K and of V.
  void want_keys(Stream k, Stream v) {
    k_ = k, v_ = v, per_step_ = k.bytes + v.bytes, busy_ = true;
  }

  // What can wait until those are on their way, in the order of need.
  void want_later(Stream rows) { later_.push_back(rows), busy_ = true; }
  void forget_later() { later_.clear(), next_ = 0; }

  JATTN_INLINE void step() {
    if (busy_) fetch();
  }

  // Fetches as many bytes as were just used. Memory is fastest when it is asked evenly and in
  // order, whatever order the bytes are used in.
  JATTN_INLINE void keep_up(Index used) {
    for (owed_ += used; owed_ > 0; owed_ -= per_step_) step();
  }

 private:
  __attribute__((noinline)) void fetch() {
    const bool more_k = k_.step(), more_v = v_.step();
    if (more_k || more_v) return;
    for (int rows = 0; rows < 2 && (busy_ = next_ < later_.size());) {
      if (later_[next_].step()) ++rows;
      else ++next_;
    }
  }

  Stream k_, v_;
  std::vector<Stream> later_;
  size_t next_ = 0;
  bool busy_ = false;
  Index per_step_ = 1024, owed_ = 0;
};
