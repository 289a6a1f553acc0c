// The whole kernel. A source file includes this once for its instruction set, after defining:
//   SEQJAX_KERNEL        the name of the `Kernel` to define
//   SEQJAX_LANES         floats in a vector register
//   SEQJAX_TILE_VECTORS  vectors across a GEMM register tile, which has six rows
//   SEQJAX_TARGET        optionally, the instructions to allow

// Everything that is shared between the builds comes first, so that it is compiled for any processor.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "problem.h"
#include "schedule.h"

#define SEQJAX_PRAGMA(...) SEQJAX_PRAGMA_TEXT(__VA_ARGS__)
#define SEQJAX_PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#if defined(__clang__)
#define SEQJAX_SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SEQJAX_SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, Indices{__VA_ARGS__})
#endif

#if defined(SEQJAX_TARGET) && defined(__clang__)
SEQJAX_PRAGMA(clang attribute push(__attribute__((target(SEQJAX_TARGET))), apply_to = function))
#elif defined(SEQJAX_TARGET)
SEQJAX_PRAGMA(GCC push_options)
SEQJAX_PRAGMA(GCC target(SEQJAX_TARGET))
#endif

namespace seqjax {
namespace {

constexpr int64_t kLanes = SEQJAX_LANES;
constexpr int kTileVectors = SEQJAX_TILE_VECTORS;

// Each of these builds on those before it.
// clang-format off
#include "simd.h"
#include "functions.h"
#include "gemm.h"
#include "small_gemm.h"
#include "workspace.h"
#include "interpreter.h"
#include "broadcasts.h"
#include "plan.h"
#include "weight_gradients.h"
#include "sweep.h"
#include "pass.h"
#include "softmax.h"
#include "attention.h"
#include "chunkwise.h"
// clang-format on

int64_t unroll_workspace(const Program& program, const Sizes& s) {
  Workspace workspace(nullptr);
  Pass{program, s, workspace};
  return std::max<int64_t>(workspace.used(), 1);
}

void unroll(const Problem& p, ThreadPool& pool) {
  Workspace workspace(p.workspace);
  Pass(*p.program, p, workspace).run(p, Schedule(p), pool);
}

int64_t softmax_workspace(const SoftmaxSizes& s) {
  Workspace workspace(nullptr);
  Softmax{s, workspace};
  return workspace.used();
}

void run_softmax(const SoftmaxProblem& p, ThreadPool& pool) {
  Workspace workspace(p.workspace);
  Softmax(p, workspace).run(p, pool);
}

// A thread takes the next head of a row when it is free. No sum depends on which thread has it.
template <class Head, class Row, class HeadSizes>
void run_heads(const std::vector<Row>& rows, const HeadSizes& s, ThreadPool& pool) {
  Workspace measured(nullptr);
  Head{s, measured};
  // The number of threads is not known when XLA's buffers are, so this is on the heap.
  const std::unique_ptr<float[]> heap(new float[pool.size() * measured.used() + kMaxLanes]);
  float* const aligned = heap.get() + -reinterpret_cast<uintptr_t>(heap.get()) % 64 / sizeof(float);
  std::atomic<int64_t> next{0};
  const int64_t tasks = rows.size() * s.heads;
  pool.parallel_for(pool.size(), 1, pool.size(), [&](Part thread) {
    Workspace workspace(aligned + thread.index * measured.used());
    Head head(s, workspace);
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;)
      head.run(rows[task / s.heads], task % s.heads);
  });
}

}  // namespace
}  // namespace seqjax

#if defined(SEQJAX_TARGET) && defined(__clang__)
#pragma clang attribute pop
#elif defined(SEQJAX_TARGET)
#pragma GCC pop_options
#endif

const seqjax::Kernel seqjax::SEQJAX_KERNEL = {unroll_workspace,     useful_threads, unroll,
                                              softmax_workspace,    run_softmax,    run_heads<Attention>,
                                              run_heads<Chunkwise>, kPanelWidth};
