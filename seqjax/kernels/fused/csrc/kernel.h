// The whole kernel. A source file includes this once for its instruction set, after defining:
//   SEQJAX_KERNEL        the name of the `Kernel` to define
//   SEQJAX_LANES         floats in a vector register
//   SEQJAX_TILE_VECTORS  vectors across a GEMM register tile, which has six rows
//   SEQJAX_TARGET        optionally, the instructions to allow

// Everything that is shared between the builds comes first, so that it is compiled for any processor.
#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "problem.h"
#include "schedule.h"

#define SEQJAX_PRAGMA(...) SEQJAX_PRAGMA_TEXT(__VA_ARGS__)
#define SEQJAX_PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#if defined(__clang__)
#define SEQJAX_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
using ShuffleIndices = int __attribute__((vector_size(16)));
#define SEQJAX_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, ShuffleIndices{__VA_ARGS__})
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
#include "gemm.h"
#include "workspace.h"
#include "cells.h"
#include "plan.h"
#include "forward.h"
#include "backward.h"
#include "softmax.h"
// clang-format on

template <class Visit>
auto with_cell(const Sizes& s, const Visit& visit) {
  switch (static_cast<CellKind>(s.cell)) {
    case CellKind::kElmanTanh: return visit(Elman<false>{});
    case CellKind::kElmanRelu: return visit(Elman<true>{});
    case CellKind::kGru: return visit(Gru<false>{});
    case CellKind::kGruResetAfter: return visit(Gru<true>{});
    default: return visit(Lstm{});
  }
}

BufferSizes buffer_sizes(const Sizes& s) {
  return with_cell(s, [&](auto cell) {
    using Cell = decltype(cell);
    Workspace forward(nullptr), backward(nullptr);
    Forward<Cell>{s, forward};
    Backward<Cell>{s, backward};
    const Residuals residuals =
        s.chunk ? chunk_checkpoints<Cell>(s, nullptr) : step_residuals<Cell>(s, nullptr);
    return BufferSizes{Cell::kGates,         Cell::kStates,  Cell::kHiddenBias,
                       residuals.row_size(), forward.used(), backward.used()};
  });
}

template <template <class> class Pass>
void run(const Problem& p, ThreadPool& pool) {
  with_cell(p, [&](auto cell) {
    Workspace workspace(p.workspace);
    Pass<decltype(cell)>(p, workspace).run(p, Schedule(p), pool);
  });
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

}  // namespace
}  // namespace seqjax

#if defined(SEQJAX_TARGET) && defined(__clang__)
#pragma clang attribute pop
#elif defined(SEQJAX_TARGET)
#pragma GCC pop_options
#endif

const seqjax::Kernel seqjax::SEQJAX_KERNEL = {buffer_sizes, run<Forward>, run<Backward>, softmax_workspace,
                                              run_softmax};
