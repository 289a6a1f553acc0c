// Runs the kernel on std::threads, for ThreadSanitizer, which cannot see into XLA's own pool.
//
// Usage: thread_driver [race]. Prints a line of JSON for each pass of each case under each executor.
//
// On a busy machine the caller would steal every task back, and leave no concurrency to check. So the linker's
// --wrap routes three of the sanitizer's entry points through this file, to steer the threads and to record
// who did what. The wrappers use only relaxed atomics, which add no ordering that could hide a race.

#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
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

std::string label(const std::string& mode, const std::string& pass, int64_t steps = 0) {
  return R"("mode": ")" + mode + R"(", "pass": ")" + pass + R"(", "steps": )" + std::to_string(steps);
}

// With `options`, the problem is reversed and has a mask and resets.
Problem make_problem(const Kernel& kernel, const Sizes& s, bool options, Arrays& arrays) {
  const BufferSizes sizes = kernel.buffer_sizes(s);
  const int64_t width = sizes.gates * s.hidden, tokens = s.rows() * s.steps;
  const int64_t carry = s.rows() * sizes.states * s.hidden;
  Problem p{s};
  p.reverse = options;
  p.weights = {arrays.floats(s.features * width), arrays.floats(s.hidden * width), arrays.floats(width),
               sizes.hidden_bias ? arrays.floats(s.hidden) : nullptr};
  p.d_weights = {arrays.output(s.features * width), arrays.output(s.hidden * width), arrays.output(width),
                 sizes.hidden_bias ? arrays.output(s.hidden) : nullptr};
  if (s.lookup) {
    p.indices = arrays.input<int32_t>(tokens, [&](int bits) { return bits % s.features; });
  } else {
    p.xs = arrays.floats(tokens * s.features);
    p.d_xs = arrays.output(tokens * s.features);
  }
  if (options) {
    p.mask = arrays.input<bool>(tokens, [](int bits) { return bits % 8 != 0; });
    p.resets = arrays.input<bool>(tokens, [](int bits) { return bits % 5 == 0; });
  }
  p.carry = arrays.floats(carry);
  p.d_final_carry = arrays.floats(carry);
  p.d_ys = arrays.floats(tokens * s.hidden);
  p.final_carry = arrays.output(carry);
  p.d_carry = arrays.output(carry);
  p.ys = arrays.output(tokens * s.hidden);
  p.residuals = arrays.scratch(s.rows() * sizes.residuals_per_row);
  p.workspace = arrays.scratch(std::max(sizes.forward_workspace, sizes.backward_workspace));
  return p;
}

void run_cell(const Kernel& kernel, const std::string& mode, const Sizes& s, bool options) {
  Arrays arrays;
  Problem p = make_problem(kernel, s, options, arrays);
  const int64_t tokens = s.rows() * s.steps;
  const auto forward = [&](ThreadPool& pool) { kernel.forward(p, pool); };
  run(label(mode, "forward", s.steps), arrays, p.ys, tokens * s.hidden, forward);
  run(label(mode, "backward", s.steps), arrays, s.lookup ? p.d_weights.input : p.d_xs,
      s.features * (s.lookup ? kernel.buffer_sizes(s).gates * s.hidden : tokens),
      [&](ThreadPool& pool) { kernel.backward(p, pool); });
  p.residuals = nullptr;
  if (!options) run(label(mode, "inference", s.steps), arrays, p.ys, tokens * s.hidden, forward);
}

// With `race`, the groups all write the same outputs.
void run_cell_groups(const Kernel& kernel, bool race) {
  const Sizes s{static_cast<int64_t>(CellKind::kLstm), 2, 4, 1, 16, 16, 0, 0};
  const int64_t size = s.rows() * s.steps * s.hidden;
  Arrays arrays;
  float *ys = arrays.output(kThreads * size), *d_xs = arrays.output(kThreads * size);
  std::vector<Problem> problems;
  for (int group = 0; group < kThreads; ++group) {
    problems.push_back(make_problem(kernel, s, false, arrays));
    problems.back().ys = ys + (race ? 0 : group * size);
    problems.back().d_xs = d_xs + group * size;
  }
  run(label("groups", "forward", s.steps), arrays, ys, kThreads * size,
      [&](ThreadPool& pool) { run_groups(problems, kernel.forward, pool); });
  run(label("groups", "backward", s.steps), arrays, d_xs, kThreads * size,
      [&](ThreadPool& pool) { run_groups(problems, kernel.backward, pool); });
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
  run(label("softmax", s.gradients ? "backward" : "inference"), arrays, p.d_table, s.words * s.features,
      [&](ThreadPool& pool) { kernel.softmax(p, pool); });
}

}  // namespace

int main(int argc, char**) {
  const Kernel& kernel = kGenericKernel;  // The builds differ only in their vectors.
  const bool race = argc > 1;
  run_cell_groups(kernel, race);
  if (race) return 0;
  for (int64_t cell = 0; cell < static_cast<int64_t>(CellKind::kCount); ++cell) {
    // About 40,000 recurrent weights and 11 rows are split by units in every build. Odd sizes leave padding.
    const int64_t gates = kernel.buffer_sizes({cell, 1, 1, 1, 1, 1, 0, 0}).gates;
    const int64_t wide = static_cast<int64_t>(std::sqrt(40000 / gates)) | 1;
    // cell, outer, steps, inner, features, hidden, chunk, lookup
    run_cell(kernel, "rows", {cell, 13, 24, 1, 17, 19, 0, 0}, false);
    run_cell(kernel, "rows", {cell, 1, 24, 13, 5, 67, 16, 1}, true);
    run_cell(kernel, "units", {cell, 11, 6, 1, 17, wide, 0, 0}, false);
    run_cell(kernel, "units", {cell, 1, 6, 11, 5, wide, 4, 1}, true);
    run_cell(kernel, "serial steps", {cell, 1, 24, 1, 17, 67, 0, 0}, false);
  }
  // Two chunks of tokens, with a last block of words that is short.
  for (const int64_t gradients : {0, 1}) run_softmax(kernel, {270, 400, 17, gradients});
}
