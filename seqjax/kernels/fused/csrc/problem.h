// What the handlers hand to a kernel: a cell or a softmax over one batch, with every shape already checked.
#pragma once

#include <cstdint>
#include <new>
#include <vector>

#include "thread_pool.h"

namespace seqjax {

// In the order of `CELL_KINDS` in call.py.
enum class CellKind { kElmanTanh, kElmanRelu, kGru, kGruResetAfter, kLstm, kCount };

// Sequences are [outer, steps, inner, ...], which covers both axis orders. A row is an (outer, inner) pair.
struct Sizes {
  int64_t cell;
  int64_t outer, steps, inner;
  int64_t features, hidden;
  int64_t chunk;   // steps between checkpoints, or 0 to save every step's gates
  int64_t lookup;  // whether an input is the index of a row of w_input, and not a vector to multiply by it

  int64_t rows() const { return outer * inner; }
};

template <class Float>
struct Weights {
  Float* input;        // [features, gates * hidden]
  Float* hidden;       // [hidden, gates * hidden]
  Float* bias;         // [gates * hidden]
  Float* hidden_bias;  // [hidden], or null
};

// A null pointer is an absent operand or an unused result. A carry is [rows, states * hidden].
struct Problem : Sizes {
  bool reverse;
  Weights<const float> weights;
  const float* xs;
  const int32_t* indices;
  const bool *mask, *resets;
  float* residuals;  // [rows, BufferSizes::residuals_per_row]: forward writes, backward only reads
  float* workspace;

  const float* carry;
  float *final_carry, *ys;

  const float *d_final_carry, *d_ys;
  Weights<float> d_weights;
  float *d_carry, *d_xs;
};

struct BufferSizes {
  int64_t gates, states, hidden_bias;
  int64_t residuals_per_row, forward_workspace, backward_workspace;  // in floats
};

struct SoftmaxSizes {
  int64_t tokens, words, features;
  int64_t gradients;  // whether to compute them
};

// The gradients are those of the losses' sum under `weights`.
struct SoftmaxProblem : SoftmaxSizes {
  const float *states, *table, *bias;  // [tokens, features], [words, features], [words]
  const int32_t* targets;
  const float* weights;
  float *losses, *d_states, *d_table, *d_bias;
  float* workspace;
};

// One build of the kernel, for one instruction set.
struct Kernel {
  BufferSizes (*buffer_sizes)(const Sizes&);
  void (*forward)(const Problem&, ThreadPool&);
  void (*backward)(const Problem&, ThreadPool&);
  int64_t (*softmax_workspace)(const SoftmaxSizes&);
  void (*softmax)(const SoftmaxProblem&, ThreadPool&);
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
