// What the handlers hand to a kernel: a program, a softmax, attention or a matrix state, with every shape
// already checked.
#pragma once

#include <cstdint>
#include <new>
#include <vector>

#include "program.h"
#include "thread_pool.h"

namespace seqjax {

// Sequences are [outer, steps, inner, ...], which covers both axis orders. A row is an (outer, inner) pair.
struct Sizes {
  int64_t outer, steps, inner;
  int64_t reverse;
  int64_t chunk;      // steps between checkpoints, or 0 to save every step's record
  int64_t residuals;  // floats for each row's records or checkpoints

  int64_t rows() const { return outer * inner; }
};

struct Problem : Sizes {
  const Program* program;
  std::vector<float*> arrays;  // for each of the program's buffers that is XLA's
  const bool *mask, *resets;   // or null
  float* workspace;

  float* array(Kind kind, size_t index = 0) const {
    return index < program->all(kind).size() ? arrays[program->all(kind)[index]] : nullptr;
  }
};

// The floats that a row's residuals need: a record for each step, or the state at the start of each chunk.
inline int64_t residuals_needed(const Program& program, const Sizes& s) {
  if (!s.chunk || !program.record_width()) return s.steps * program.record_width() + kMaxLanes;
  int64_t state = 0;
  for (const int64_t buffer : program.all(kState)) state += program.width(buffer);
  return ceil_div(s.steps, s.chunk) * state;
}

struct SoftmaxSizes {
  int64_t tokens, words, features;
  int64_t gradients;  // whether to compute them
  int64_t rounded;    // whether the logits' gradient is rounded to bfloat16 for its two GEMMs
};

// The gradients are those of the losses' sum under `weights`.
struct SoftmaxProblem : SoftmaxSizes {
  const float *states, *table, *bias;  // [tokens, features], [words, features], [words]
  const int32_t* targets;
  const float* weights;
  float *losses, *d_states, *d_table, *d_bias;
  float* workspace;
};

struct AttentionSizes {
  int64_t steps, window, heads, size;
  int64_t gradients;  // 1 to compute them from the outputs' gradient, and 0 to compute the outputs
};

// One row. Query t sees key `window + t`, and `reach[t]` keys before it.
struct AttentionProblem {
  const float *q, *k, *v;  // [steps, heads * size], and twice [window + steps, heads * size]
  const int32_t* reach;
  float* y;  // the outputs, or their gradient
  float *d_q, *d_k, *d_v;
};

struct ChunkwiseSizes {
  int64_t steps, heads, key_size, value_size;
  int64_t delta, reverse, has_mask, has_resets, gradients;  // each 0 or 1
};

// One row. What a call lacks is null.
struct ChunkwiseProblem {
  const float *carry, *initial;               // [heads, key_size, value_size]
  const float *q, *k, *v, *log_decay, *beta;  // [steps, heads, a size or 1]
  const bool *mask, *resets;
  float *final, *y;  // the results, or their gradients
  float *d_carry, *d_initial, *d_q, *d_k, *d_v, *d_log_decay, *d_beta;
};

// Waking a thread takes about as long as two million multiplications do.
inline int64_t threads_worth_waking(double multiplications) {
  return std::clamp(multiplications / 2e6, 1.0, 1e6);
}

// One build of the kernel, for one instruction set.
struct Kernel {
  int64_t (*workspace)(const Program&, const Sizes&);                // in floats
  int64_t (*threads)(const Program&, const Sizes&, int64_t groups);  // that they can keep busy
  void (*unroll)(const Problem&, ThreadPool&);
  int64_t (*softmax_workspace)(const SoftmaxSizes&);
  void (*softmax)(const SoftmaxProblem&, ThreadPool&);
  void (*attend)(const std::vector<AttentionProblem>&, const AttentionSizes&, ThreadPool&);
  void (*chunkwise)(const std::vector<ChunkwiseProblem>&, const ChunkwiseSizes&, ThreadPool&);
  int64_t panel_width;
};

extern const Kernel kGenericKernel, kAvx2Kernel, kAvx512Kernel;

// Gives each thread whole problems, unless they are too few to share evenly.
inline void run_groups(const std::vector<Problem>& problems, void (*pass)(const Problem&, ThreadPool&),
                       ThreadPool& pool) {
  const int64_t groups = problems.size();
  if (groups < 4 * pool.size() && groups % pool.size()) {
    for (const Problem& problem : problems) pass(problem, pool);
    return;
  }
  std::atomic<bool> out_of_memory{false};
  pool.parallel_for(groups, 1, pool.size(), [&](Range range) {
    ThreadPool serial;
    try {
      for (int64_t group = range.begin; group < range.end; ++group) pass(problems[group], serial);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

}  // namespace seqjax
