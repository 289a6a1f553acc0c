// Sharing work between the calling thread and helpers from a thread pool.
//
// A pool may start a helper late, never, or on the caller's own thread. So the leader offers each part, takes
// back any that nobody has started, and waits only for parts that are running. Which thread runs a part has
// no effect on the result.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace seqjax {

constexpr int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }
constexpr int64_t round_up(int64_t count, int64_t size) { return divide_up(count, size) * size; }

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }

  // One of `parts` nearly equal pieces, cut at multiples of `grain`.
  Range part(int64_t index, int64_t parts, int64_t grain = 1) const {
    const int64_t grains = divide_up(size(), grain);
    return {std::min(end, begin + divide_up(grains * index, parts) * grain),
            std::min(end, begin + divide_up(grains * (index + 1), parts) * grain)};
  }
};

// Flushes subnormal numbers to zero, as XLA does. Vanishing gradients would otherwise be slow on some
// processors.
class FlushSubnormals {
 public:
  FlushSubnormals() : previous_(get()) { set(previous_ | kFlush); }
  ~FlushSubnormals() { set(previous_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t get() { return _mm_getcsr(); }
  static void set(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t get() { return 0; }
  static void set(uint64_t) {}
#endif
  uint64_t previous_;
};

class Team {
 public:
  Team() = default;

  template <class Pool>
  Team(Pool& pool, int64_t size) : desks_(std::make_shared<std::vector<Desk>>(size - 1)), size_(size) {
    for (Desk& desk : *desks_) {
      pool.Schedule([keep_alive = desks_, &desk, leader = std::this_thread::get_id()] {
        if (std::this_thread::get_id() != leader) desk.serve();
      });
    }
  }

  Team(const Team&) = delete;

  ~Team() {
    for (int64_t i = 0; i < size_ - 1; ++i) (*desks_)[i].state.store(kClosed, std::memory_order_relaxed);
  }

  int64_t size() const { return size_; }

  // Calls `work` on up to `parts` pieces of [0, count), cut at multiples of `grain`, and returns when all are
  // done. Within `work`, only splits into one part are allowed.
  template <class Work>
  void split(int64_t count, int64_t grain, int64_t parts, const Work& work) {
    const Range whole{0, count};
    if (parts > 1) parts = std::min({parts, size_, divide_up(count, grain)});
    if (parts <= 1) return work(whole);
    for (int64_t part = 1; part < parts; ++part) {
      Desk& desk = (*desks_)[part - 1];
      desk.call = [](const void* work, Range range) { (*static_cast<const Work*>(work))(range); };
      desk.work = &work;
      desk.range = whole.part(part, parts, grain);
      desk.state.store(kOffered, std::memory_order_release);
    }
    work(whole.part(0, parts, grain));
    for (int64_t part = 1; part < parts; ++part) (*desks_)[part - 1].take_offer();
    for (int64_t part = 1; part < parts; ++part) {
      for (int spins = 0; (*desks_)[part - 1].state.load(std::memory_order_acquire) != kIdle;) relax(spins);
    }
  }

 private:
  enum State { kIdle, kOffered, kRunning, kClosed };

  static void relax(int& spins) {
    // Yielding matters where threads outnumber cores, and the awaited thread needs this one's.
    if (spins > 200) return std::this_thread::yield();
    ++spins;
#if defined(__x86_64__)
    _mm_pause();
#endif
  }

  struct alignas(128) Desk {
    std::atomic<State> state{kIdle};
    void (*call)(const void*, Range);
    const void* work;
    Range range;

    bool take_offer() {
      State expected = kOffered;
      if (state.load(std::memory_order_relaxed) != expected) return false;
      if (!state.compare_exchange_strong(expected, kRunning, std::memory_order_acquire)) return false;
      call(work, range);
      state.store(kIdle, std::memory_order_release);
      return true;
    }

    void serve() {
      const FlushSubnormals flush;
      for (int spins = 0; state.load(std::memory_order_relaxed) != kClosed;) {
        if (take_offer()) spins = 0;
        relax(spins);
      }
    }
  };

  std::shared_ptr<std::vector<Desk>> desks_;
  int64_t size_ = 1;
};

}  // namespace seqjax
