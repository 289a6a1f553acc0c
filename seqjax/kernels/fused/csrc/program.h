// A program: one step of one row, as instructions on vectors of floats. encoding.py writes it.
//
// Reading a program checks it, so that one that is read cannot reach outside its buffers.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <string>

#include "operations.h"
#include "thread_pool.h"

namespace seqjax {

struct InvalidArgument {
  std::string message;
};

#define SEQJAX_ENUMERATOR(name, operands, value) name,
enum class Op : int64_t { SEQJAX_OPERATIONS(SEQJAX_ENUMERATOR) kCount };

// The widest vector of any build. Element-wise operations and GEMMs run to the end of their last vector.
constexpr int64_t kMaxLanes = 16, kMaxPanelWidth = 64;

// In the order of `_KINDS` in encoding.py.
enum Kind : int64_t {
  // XLA's operands.
  kVectors,  // [width]: the parameters and constants that all rows read
  kMatrix,   // [width]: weights, which are read through views
  kInput,    // [outer, steps, inner, width]
  kState,    // [rows, width]: one array of the carry, or going back its gradient
  kInitial,  // [rows, width]: what a reset puts in its place
  kMask,
  kResets,
  // XLA's results.
  kSums,             // [width]: sums over all rows and steps
  kTotal,            // [width]: a matrix's gradient
  kOutput,           // [outer, steps, inner, width]
  kNext,             // [rows, width]: the state after a step, and so after the last
  kInitialGradient,  // [rows, width]
  // The residuals of one step: a result going forward, and an operand going back.
  kRecord,
  // Scratch, which lasts for a block of steps, for a step, or from one GEMM to the next.
  kBlock,
  kStep,
  kTile,
  kKinds
};

struct Declaration {
  Kind kind;
  int64_t width;
};

// A matrix within a kMatrix or a kTotal. One of its strides is 1.
struct View {
  int64_t buffer, offset, rows, columns, row_stride, column_stride;
  int64_t rounded;  // to bfloat16
  int64_t packed;   // whether it is already in the GEMM's panels, which the strides then do not describe
};

// A piece of a gather: `length` elements from `offset` on, `stride` apart.
struct Slice {
  int64_t offset, stride, length;
};

// Each `run` consecutive elements are read `repeats` times before the next. So a vector is broadcast to the
// rows of a matrix, or with a run of 1 to its columns.
struct Operand {
  int64_t buffer, offset;  // a buffer of -1 is no operand
  int64_t run, repeats;
};

// The result has `size` elements.
//
//   load, store  copy from a sequence or the record, and to one
//   prefetch     asks the cache for the next step's a, which is in the record
//   gather       joins `count` slices of a, from slice `index` on
//   reduce_*     reduces a, seen as [size / index, count, index], over its middle axis. A sum may be of a *
//   b,
//                where b may be broadcast along the other axis of each matrix
//   lookup       the row of view `index` that the integer a names, or NaN
//   accumulate   adds a, or a * b, to the sums
//   matmul       a times view `index`, plus b if there is one
//   outer        adds the outer product of a and b to view `index`
//   scatter      adds b to the row of view `index` that the integer a names
struct Instruction {
  Op op;
  int64_t size, index, count;
  Operand result, operands[3];

  // Whether one element of an operand stands for all.
  bool is_scalar(const Operand& x) const { return op != Op::reduce_sum && x.run == 1 && x.repeats == size; }

  bool is_broadcast() const {
    return std::any_of(operands, operands + 3,
                       [&](const Operand& x) { return x.repeats > 1 && !is_scalar(x); });
  }

  // The longest pieces of the result within which each operand is contiguous or one element.
  int64_t segment() const {
    int64_t length = size;
    for (const Operand& x : operands) {
      if (x.repeats > 1) length = std::gcd(length, x.run == 1 ? x.repeats : x.run);
    }
    return length;
  }
};

// Entries that stay where they are in the program's words. A stream reads its program at every step.
template <class Entry>
struct Table {
  const Entry* first = nullptr;
  size_t count = 0;

  const Entry* begin() const { return first; }
  const Entry* end() const { return first + count; }
  const Entry& operator[](size_t index) const { return first[index]; }
  size_t size() const { return count; }
  bool empty() const { return !count; }
};

// The indices of consecutive buffers.
struct Indices {
  struct Iterator {
    int64_t index;
    int64_t operator*() const { return index; }
    void operator++() { ++index; }
    bool operator!=(Iterator other) const { return index != other.index; }
  };
  int64_t first = 0;
  size_t count = 0;

  Iterator begin() const { return {first}; }
  Iterator end() const { return {first + static_cast<int64_t>(count)}; }
  int64_t operator[](size_t index) const { return first + index; }
  size_t size() const { return count; }
  bool empty() const { return !count; }
};

// What needs no state runs before the steps of a block, and what the state does not need runs after them.
enum Section { kBefore, kEachStep, kAfter, kSections };
using Code = std::array<Table<Instruction>, kSections>;

class Program {
 public:
  // The words must outlive it. Each table is its length, then its entries. A forward program has no backward
  // code. A backward program has forward code only to recompute chunks.
  Program(const int64_t* words, int64_t count) : next_(words), end_(words + count) {
    for (const int64_t* word = words; word < end_; ++word)
      require(*word > -kLimit && *word < kLimit, "a number is out of range");
    read(buffers), read(views), read(slices);
    for (Code* code : {&forward, &backward}) {
      for (auto& section : *code) read(section);
    }
    require(next_ == end_, "it goes on past its end");
    check_buffers();
    for (const View& view : views) check(view);
    for (const Code* code : {&forward, &backward}) {
      for (const Section section : {kBefore, kEachStep, kAfter}) {
        for (const Instruction& instruction : (*code)[section]) check(instruction, section, code == &forward);
      }
    }
  }

  // The indices of the buffers of one kind.
  Indices all(Kind kind) const { return by_kind_[kind]; }
  int64_t width(int64_t buffer) const { return buffers[buffer].width; }
  int64_t record_width() const { return all(kRecord).empty() ? 0 : width(all(kRecord)[0]); }
  bool is_streaming() const {
    return std::any_of(views.begin(), views.end(), [](const View& view) { return view.packed; });
  }
  bool is_backward() const { return !backward[kEachStep].empty(); }

  Table<Declaration> buffers;  // in the order of their kinds
  Table<View> views;
  Table<Slice> slices;
  Code forward, backward;

 private:
  // So that no sum of two products overflows.
  static constexpr int64_t kLimit = int64_t{1} << 31;

  static void require(bool condition, const char* fault) {
    if (!condition) throw InvalidArgument{std::string("the program is invalid: ") + fault};
  }

  template <class Entry>
  void read(Table<Entry>& table) {
    constexpr int64_t kWords = sizeof(Entry) / sizeof(int64_t);
    require(next_ < end_ && *next_ >= 0 && *next_ * kWords < end_ - next_, "it ends too soon");
    table = {reinterpret_cast<const Entry*>(next_ + 1), static_cast<size_t>(*next_)};
    next_ += 1 + table.size() * kWords;
  }

  void check_buffers() {
    for (size_t index = 0; index < buffers.size(); ++index) {
      const auto [kind, width] = buffers[index];
      require(kind >= 0 && kind < kKinds && width > 0, "a buffer has no kind or no width");
      require(!index || kind >= buffers[index - 1].kind, "the buffers are out of order");
      if (!by_kind_[kind].count++) by_kind_[kind].first = index;
    }
    for (const Kind kind : {kMask, kResets, kRecord, kSums})
      require(all(kind).size() <= 1, "a buffer is declared twice");
    const bool resets = !all(kResets).empty(), runs_forward = !forward[kEachStep].empty();
    require(runs_forward || is_backward(), "it has no step");
    const auto check_like_state = [&](Kind kind, bool needed) {
      require(all(kind).size() == (needed ? all(kState).size() : 0), "an array of the carry is missing");
      for (size_t i = 0; i < all(kind).size(); ++i)
        require(width(all(kind)[i]) == width(all(kState)[i]), "the arrays of the carry differ in width");
    };
    check_like_state(kNext, true);
    check_like_state(kInitial, resets && runs_forward);
    check_like_state(kInitialGradient, resets && is_backward());
  }

  bool is_one_of(int64_t buffer, std::initializer_list<Kind> kinds) const {
    if (buffer < 0 || buffer >= static_cast<int64_t>(buffers.size())) return false;
    return std::find(kinds.begin(), kinds.end(), buffers[buffer].kind) != kinds.end();
  }

  void check(const View& v) const {
    require(is_one_of(v.buffer, {kMatrix, kTotal}), "a view is of no matrix");
    require(v.rows > 0 && v.columns > 0 && v.offset >= 0 && std::min(v.row_stride, v.column_stride) == 1 &&
                v.offset + (v.rows - 1) * v.row_stride + (v.columns - 1) * v.column_stride < width(v.buffer),
            "a view reaches outside its matrix");
    require(!v.packed || v.offset + v.rows * round_up(v.columns, kMaxPanelWidth) <= width(v.buffer),
            "a view's panels reach outside its matrix");
  }

  void check(const Instruction& in, Section section, bool is_forward) const {
#define SEQJAX_OPERAND_COUNT(name, operands, value) operands,
    static constexpr int kOperands[] = {SEQJAX_OPERATIONS(SEQJAX_OPERAND_COUNT)};
    require(in.op >= Op{} && in.op < Op::kCount && in.size > 0, "an instruction has no operation or no size");
    const Operand &a = in.operands[0], &b = in.operands[1];
    const bool b_is_optional = in.op == Op::matmul || in.op == Op::reduce_sum || in.op == Op::accumulate;
    const int operands = b_is_optional && b.buffer == -1 ? 1 : kOperands[static_cast<int>(in.op)];
    for (int i = operands; i < 3; ++i)
      require(in.operands[i].buffer == -1 && in.operands[i].repeats == 1, "there are too many operands");

    const auto spans = [&](const Operand& x, int64_t size, std::initializer_list<Kind> kinds) {
      require(is_one_of(x.buffer, kinds), "an operand is in the wrong kind of buffer");
      const auto [kind, width] = buffers[x.buffer];
      require(section == kEachStep || (kind != kState && kind != kNext && kind != kStep),
              "a step's buffer is used outside the step");
      require(x.run > 0 && x.repeats > 0 && size % (x.run * x.repeats) == 0, "a broadcast does not fit");
      require(x.repeats == 1 || can_broadcast(in, x), "an operand cannot be broadcast");
      // Scratch and the residuals have room after each row for the rest of a vector. This has to bring its
      // own.
      const int64_t extent = size / x.repeats + (kind == kVectors ? kMaxLanes : 0);
      require(x.offset >= 0 && x.offset + extent <= width, "an operand reaches outside its buffer");
    };
    const auto reads = [&](const Operand& x, int64_t size) {
      spans(x, size, {kVectors, kRecord, kState, kNext, kBlock, kStep, kTile});
    };
    const auto writes = [&](std::initializer_list<Kind> kinds = {kRecord, kNext, kBlock, kStep, kTile}) {
      require(in.result.repeats == 1, "a result cannot be broadcast");
      spans(in.result, in.size, kinds);
      require(is_forward || buffers[in.result.buffer].kind != kRecord, "backward code writes to the record");
    };
    const auto view = [&](Kind kind) -> const View& {
      require(in.index >= 0 && in.index < static_cast<int64_t>(views.size()), "a view is missing");
      const View& v = views[in.index];
      require(buffers[v.buffer].kind == kind && v.columns == in.size, "a view does not fit its instruction");
      require(in.op == Op::matmul || v.column_stride == 1, "a view's rows are not contiguous");
      return v;
    };

    switch (in.op) {
      case Op::load: return spans(a, in.size, {kInput, kRecord}), writes();
      case Op::store: return reads(a, in.size), writes({kOutput, kRecord});
      case Op::prefetch:
        require(in.result.buffer == -1, "a prefetch has no result");
        return spans(a, in.size, {kRecord});
      case Op::accumulate:
        for (int i = 0; i < operands; ++i) reads(in.operands[i], in.size);
        return writes({kSums});
      case Op::lookup: return view(kMatrix), reads(a, 1), writes();
      case Op::gather: return reads(a, extent_of_slices(in)), writes();
      case Op::reduce_sum:
      case Op::reduce_max:
      case Op::reduce_min:
        require(in.index > 0 && in.count > 0 && in.size % in.index == 0, "a reduction has the wrong shape");
        for (int i = 0; i < operands; ++i) reads(in.operands[i], in.size * in.count);
        return writes();
      case Op::matmul:
        spans(a, view(kMatrix).rows, {kVectors, kState, kNext, kBlock, kStep});
        if (operands == 2) spans(b, in.size, {kVectors, kState, kNext, kBlock, kStep});
        return writes({kNext, kBlock, kStep});
      case Op::outer:
      case Op::scatter: {
        const int64_t rows = view(kTotal).rows;
        require(section == kAfter && in.result.buffer == -1, "a weight gradient is out of place");
        return spans(a, in.op == Op::outer ? rows : 1, {kVectors, kBlock}),
               spans(b, in.size, {kVectors, kBlock});
      }
      default:
        for (int i = 0; i < operands; ++i) reads(in.operands[i], in.size);
        return writes();
    }
  }

  static bool can_broadcast(const Instruction& in, const Operand& x) {
    if (in.op == Op::reduce_sum) {
      const bool fits = in.index == 1 ? x.run == in.count : x.run == 1 && x.repeats == in.index;
      return &x == &in.operands[1] && fits && (in.index == 1 || in.index >= kMaxLanes);
    }
    if (!in.is_broadcast()) return in.op < Op::load || in.op == Op::copy;
#define SEQJAX_OR(name, operands) || in.op == Op::name
    return (false SEQJAX_BROADCASTING(SEQJAX_OR)) && in.segment() >= kMaxLanes;
  }

  int64_t extent_of_slices(const Instruction& in) const {
    require(in.index >= 0 && in.count > 0 && in.index + in.count <= static_cast<int64_t>(slices.size()),
            "a slice is missing");
    int64_t extent = 0, size = 0;
    for (int64_t i = in.index; i < in.index + in.count; ++i) {
      const auto [first, stride, length] = slices[i];
      const int64_t last = first + (length - 1) * stride;
      require(length > 0 && std::min(first, last) >= 0, "a slice reaches outside its buffer");
      extent = std::max({extent, first + 1, last + 1});
      size += length;
    }
    require(size == in.size, "slices do not fill their result");
    return extent;
  }

  const int64_t *next_, *end_;
  std::array<Indices, kKinds> by_kind_;
};

}  // namespace seqjax
