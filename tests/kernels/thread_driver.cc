// Runs the kernel on std::threads, for ThreadSanitizer, which cannot see into XLA's own pool.
//
// Usage: thread_driver [race] < cases. A case is a line: a name, the sizes, and a program's length and words.
// Prints a line of JSON for each case under each executor.
//
// On a busy machine the caller would steal every task back, and leave no concurrency to check. So the
// linker's
// --wrap routes three of the sanitizer's entry points through this file, to steer the threads and to record
// who did what. The wrappers use only relaxed atomics, which add no ordering that could hide a race.

#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <iostream>
#include <string>

#include "problem.h"

using namespace seqjax;

namespace {

constexpr int kThreads = 3;

// When the executor starts a worker.
enum Start { kNever, kInline, kAfterReturn, kPrompt, kLate };
const char* const kStartNames[] = {"never", "inline", "after return", "prompt", "late"};

thread_local int thread_index = 0;  // 0 is the caller

struct Trace {
  Start start;
  const float *output_begin, *output_end;
  int attempts, steals;  // by the caller
  int tasks;             // run by workers
  int writers;           // a bit for each thread that stored a vector to the output
  int takers;            // a bit for each thread that took one of a dynamic loop's first indices
  int released;          // whether the workers may start
} trace;

#define UNINSTRUMENTED __attribute__((no_sanitize_thread))

UNINSTRUMENTED void release_workers() { __atomic_store_n(&trace.released, 1, __ATOMIC_RELAXED); }

UNINSTRUMENTED void wait_for_release() {
  while (!__atomic_load_n(&trace.released, __ATOMIC_RELAXED)) std::this_thread::yield();
}

}  // namespace

extern "C" {
int __real___tsan_atomic32_compare_exchange_strong(int*, int*, int, int, int);
int64_t __real___tsan_atomic64_fetch_add(int64_t*, int64_t, int);
void __real___tsan_write_range(void*, size_t);

// A claim on a worker's slot. The caller loses all to prompt workers, and every other one to late workers.
UNINSTRUMENTED int __wrap___tsan_atomic32_compare_exchange_strong(int* state, int* expected, int desired,
                                                                  int order, int failure_order) {
  if (thread_index == 0 && (trace.start == kPrompt || (trace.start == kLate && trace.attempts++ % 2))) {
    release_workers();
    return false;
  }
  if (!__real___tsan_atomic32_compare_exchange_strong(state, expected, desired, order, failure_order))
    return false;
  __atomic_fetch_add(thread_index ? &trace.tasks : &trace.steals, 1, __ATOMIC_RELAXED);
  return true;
}

// The next index of a dynamic loop. With prompt workers, no thread takes a second until each has had one.
UNINSTRUMENTED int64_t __wrap___tsan_atomic64_fetch_add(int64_t* next, int64_t step, int order) {
  const int64_t index = __real___tsan_atomic64_fetch_add(next, step, order);
  if (index < kThreads) __atomic_fetch_or(&trace.takers, 1 << thread_index, __ATOMIC_RELAXED);
  while (trace.start == kPrompt && __atomic_load_n(next, __ATOMIC_RELAXED) < kThreads)
    std::this_thread::yield();
  return index;
}

// A vector store.
UNINSTRUMENTED void __wrap___tsan_write_range(void* address, size_t size) {
  if (address >= trace.output_begin && address < trace.output_end)
    __atomic_fetch_or(&trace.writers, 1 << thread_index, __ATOMIC_RELAXED);
  __real___tsan_write_range(address, size);
}
}

namespace {

struct Executor {
  std::vector<std::thread> threads;

  void Schedule(std::function<void()> worker) {
    if (trace.start == kInline) return worker();
    if (trace.start == kNever) return;
    threads.emplace_back([worker, index = threads.size() + 1] {
      thread_index = index;
      wait_for_release();
      worker();
    });
  }
};

// A case's arrays, each an allocation of its own.
class Arrays {
 public:
  template <class T, class Draw>
  T* input(int64_t count, const Draw& draw) {
    T* data = new T[count];
    inputs_.push_back(std::shared_ptr<T[]>(data));
    for (int64_t i = 0; i < count; ++i) data[i] = draw((seed_ = seed_ * 1664525 + 1013904223) >> 16);
    return data;
  }

  float* floats(int64_t count) {
    return input<float>(count, [](int bits) { return (bits - 32768) / 327680.0f; });
  }

  float* scratch(int64_t count) {
    std::shared_ptr<float[]> data(new float[count]());
    inputs_.push_back(data);
    return data.get();
  }

  float* output(int64_t count) { return outputs.emplace_back(count).data(); }

  std::deque<std::vector<float>> outputs;

 private:
  std::vector<std::shared_ptr<void>> inputs_;
  uint32_t seed_ = 0;
};

// Runs `pass` under each executor. `watched` is the output whose writers are counted.
void run(const std::string& label, Arrays& arrays, const float* watched, int64_t watched_size,
         const std::function<void(ThreadPool&)>& pass) {
  const auto initial = arrays.outputs;
  auto expected = initial;
  for (const Start start : {kNever, kInline, kAfterReturn, kPrompt, kLate}) {
    for (size_t i = 0; i < initial.size(); ++i)
      std::copy(initial[i].begin(), initial[i].end(), arrays.outputs[i].begin());
    trace = {start, watched, watched + watched_size};
    trace.released = start == kPrompt;
    Executor executor;
    {
      const FlushSubnormals flush;
      ThreadPool pool(executor, kThreads);
      pass(pool);
    }
    // Before the join, as in XLA: only the pool's own barrier orders these reads after the workers' writes.
    bool same = true;
    if (start == kNever) expected = arrays.outputs;
    for (size_t i = 0; i < expected.size(); ++i)
      same &= !std::memcmp(expected[i].data(), arrays.outputs[i].data(), expected[i].size() * sizeof(float));
    release_workers();
    for (std::thread& thread : executor.threads) thread.join();
    std::printf(R"({%s, "start": "%s", "same": %d, "steals": %d, "tasks": %d, "writers": %d, "takers": %d})"
                "\n",
                label.c_str(), kStartNames[start], same, trace.steals, trace.tasks,
                __builtin_popcount(trace.writers), __builtin_popcount(trace.takers));
  }
}

std::string label(const std::string& mode) { return R"("mode": ")" + mode + R"(")"; }

Problem make_problem(const Kernel& kernel, const Program& program, const Sizes& s, Arrays& arrays) {
  const int64_t tokens = s.rows() * s.steps;
  // The workspace starts alike in each run, since its unused lanes reach the padding of the residuals.
  Problem p{s, &program, {}, nullptr, nullptr, arrays.output(kernel.workspace(program, s))};
  for (const auto& [kind, width] : program.buffers) {
    const bool is_shared = kind == kVectors || kind == kMatrix || kind == kSums || kind == kTotal;
    const int64_t count = kind == kRecord ? s.rows() * s.residuals
                                          : width * (is_shared                           ? 1
                                                     : kind == kInput || kind == kOutput ? tokens
                                                                                         : s.rows());
    const bool is_read = kind < kSums || (kind == kRecord && program.is_backward());
    p.arrays.push_back(kind > kRecord ? nullptr : is_read ? arrays.floats(count) : arrays.output(count));
    // An input of one number is the index of a lookup.
    if (kind == kInput && width == 1)
      p.arrays.back() =
          reinterpret_cast<float*>(arrays.input<int32_t>(count, [](int bits) { return bits % 5; }));
    if (kind == kMask) p.mask = arrays.input<bool>(tokens, [](int bits) { return bits % 8 != 0; });
    if (kind == kResets) p.resets = arrays.input<bool>(tokens, [](int bits) { return bits % 5 == 0; });
  }
  return p;
}

// With `race`, the groups all write the same outputs.
void run_case(const Kernel& kernel, const std::string& mode, const Program& program, const Sizes& s,
              bool race) {
  Arrays arrays;
  std::vector<Problem> problems;
  for (int group = 0; group < (mode == "groups" ? kThreads : 1); ++group)
    problems.push_back(make_problem(kernel, program, s, arrays));
  const int64_t watched = program.all(program.all(kOutput).empty() ? kTotal : kOutput)[0];
  const int64_t size = program.width(watched) * (program.all(kOutput).empty() ? 1 : s.rows() * s.steps);
  float* const outputs = arrays.output(problems.size() * size);
  for (size_t group = 0; group < problems.size(); ++group)
    problems[group].arrays[watched] = outputs + (race ? 0 : group * size);
  run(label(mode), arrays, outputs, problems.size() * size,
      [&](ThreadPool& pool) { run_groups(problems, kernel.unroll, pool); });
}

void run_softmax(const Kernel& kernel, const SoftmaxSizes& s) {
  Arrays arrays;
  SoftmaxProblem p{s};
  p.states = arrays.floats(s.tokens * s.features);
  p.table = arrays.floats(s.words * s.features);
  p.bias = arrays.floats(s.words);
  p.targets = arrays.input<int32_t>(s.tokens, [&](int bits) { return bits % s.words; });
  p.weights = arrays.floats(s.tokens);
  p.losses = arrays.output(s.tokens);
  p.d_states = arrays.output(s.tokens * s.features);
  p.d_table = arrays.output(s.words * s.features);
  p.d_bias = arrays.output(s.words);
  p.workspace = arrays.scratch(kernel.softmax_workspace(s));
  run(label(s.gradients ? "softmax" : "softmax_inference"), arrays, p.d_table, s.words * s.features,
      [&](ThreadPool& pool) { kernel.softmax(p, pool); });
}

}  // namespace

int main(int argc, char**) {
  const Kernel& kernel = kGenericKernel;  // The builds differ only in their vectors.
  const bool race = argc > 1;
  Sizes s;
  size_t count;
  for (std::string mode;
       std::cin >> mode >> s.outer >> s.steps >> s.inner >> s.reverse >> s.chunk >> s.residuals >> count;) {
    std::vector<int64_t> words(count);
    for (int64_t& word : words) std::cin >> word;
    run_case(kernel, mode, Program(words.data(), count), s, race);
    if (race) return 0;
  }
  // Two chunks of tokens, with a last block of words that is short.
  for (const int64_t gradients : {0, 1}) run_softmax(kernel, {270, 400, 17, gradients, gradients});
}
