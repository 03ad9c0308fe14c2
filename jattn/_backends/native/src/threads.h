// Sharing numbered tasks between the calling thread and XLA's pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <thread>

#include "call.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jattn {

// Tiny weights would otherwise be denormal, and each product with one a hundred times slower.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(mode()) { set(saved_ | kFlush); }
  ~FlushDenormals() { set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t mode() { return _mm_getcsr(); }
  static void set(uint64_t bits) { _mm_setcsr(bits); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t mode() {
    uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void set(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits) : "memory"); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t mode() { return 0; }
  static void set(uint64_t) {}
#endif
  uint64_t saved_;
};

class Tasks {
 public:
  Tasks(Index count, Index threads) : count_(count), threads_(threads) {}

  // A thread's task, and the one that it will do after that, or kNone.
  static constexpr Index kNone = -1;
  struct Turn {
    Index task = kNone, next = kNone;
  };

  // Claims a task ahead, so that its data can be prefetched, except toward the end, where that
  // would leave other threads idle.
  bool take(Turn& turn) {
    turn.task = turn.next == kNone ? claim() : turn.next;
    turn.next = turn.task + 4 * (threads_ - 1) < count_ ? claim() : kNone;
    return turn.task != kNone;
  }

  // Runs `work`, which takes tasks until none is left, on up to `threads` threads. The caller is
  // one of them and waits only for helpers that have begun, so a busy pool cannot deadlock it.
  static void run(const Pool& pool, Index threads, Index count, std::function<void(Tasks&)> work) {
    auto tasks = std::make_shared<Tasks>(count, threads);
    tasks->work_ = std::move(work);
    for (Index i = 1; i < std::min(threads, count); ++i) pool.schedule([tasks] { tasks->help(); });
    tasks->work();
    tasks->close();
    if (tasks->out_of_memory_) throw std::bad_alloc();
  }

 private:
  Index claim() {
    const Index task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_ ? task : kNone;
  }

  void work() {
    FlushDenormals guard;
    try {
      work_(*this);
    } catch (const std::bad_alloc&) {
      out_of_memory_ = true;
    }
  }

  void help() {
    std::unique_lock lock(mutex_);
    if (closed_) return;
    ++helpers_;
    lock.unlock();
    work();
    lock.lock();
    if (--helpers_ == 0) idle_.notify_one();
  }

  void close() {
    // Waking from sleep takes longer than the last task of a small call.
    for (int i = 0; i < 200 && helpers_ > 0; ++i) std::this_thread::yield();
    std::unique_lock lock(mutex_);
    closed_ = true;
    idle_.wait(lock, [this] { return helpers_ == 0; });
  }

  const Index count_, threads_;
  std::function<void(Tasks&)> work_;
  std::atomic<Index> next_{0};
  std::atomic<int> helpers_{0};
  std::atomic<bool> out_of_memory_{false};
  bool closed_ = false;
  std::mutex mutex_;
  std::condition_variable idle_;
};

}  // namespace jattn
