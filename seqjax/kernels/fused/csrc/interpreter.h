// The row-wise operations. Each runs on a tile of rows, which is small enough to stay in the L1 cache.

struct Tile {
  int64_t first[kKinds];  // the tile's first row in each kind of buffer
  int64_t rows;
  const int64_t *positions, *records;  // where each row is in the sequences, and in the residuals
};

constexpr int64_t kConsecutive[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
constexpr int64_t kMaxTileRows = std::size(kConsecutive);

struct Rows {
  float* data;
  int64_t stride;
  const int64_t* indices;

  SEQJAX_INLINE float* operator[](int64_t row) const { return data + indices[row] * stride; }
};

// An operand, with its buffer found.
struct Place {
  float* data;
  int64_t stride;
  Kind kind;
  bool scalar;
  int64_t run = 1, repeats = 1;  // as an `Operand` has, but the run of one that is not broadcast is all of it

  SEQJAX_INLINE Matrix matrix(const Tile& tile) const { return {data + tile.first[kind] * stride, stride}; }
  SEQJAX_INLINE Rows in(const Tile& tile) const {
    return {matrix(tile).data, stride, kind == kRecord ? tile.records : kConsecutive};
  }
  SEQJAX_INLINE Rows far(const Tile& tile) const {
    return {data, stride, kind == kRecord ? tile.records : tile.positions};
  }
};

// An instruction that is ready to run.
struct Task {
  void (*run)(const Task&, const Tile&);  // null for a matmul
  Place result, operands[3];
  int64_t size, index, count;  // for a broadcast element-wise operation, `count` is its segment
  int64_t ahead;               // for a load, a store or a prefetch, from one step's floats to the next's
  const Slice* slices;
};

SEQJAX_INLINE const float* fill(float* line, float value) {
#pragma GCC unroll 4
  for (int i = 0; i < kMaxLanes; i += kLanes) store(line + i, splat(value));
  return line;
}

template <class Function, size_t... kIndex>
SEQJAX_INLINE void elementwise(const Task& task, const Tile& tile, std::index_sequence<kIndex...>) {
  const Rows result = task.result.in(tile), operands[] = {task.operands[kIndex].in(tile)...};
  const int64_t size = task.size, rows = tile.rows;
  const bool is_scalar[] = {task.operands[kIndex].scalar...};
  if (kLanes < kMaxLanes && size <= kLanes && !(is_scalar[kIndex] || ...)) {
    for (int64_t row = 0; row < rows; ++row)
      store(result[row], Function::apply(load(operands[kIndex][row])...));
    return;
  }
  // A scalar is spread over a cache line, which is then read again and again.
  const int64_t steps[] = {(is_scalar[kIndex] ? 0 : kMaxLanes)...};
  alignas(64) float spread[sizeof...(kIndex)][kMaxLanes];
  for (int64_t row = 0; row < rows; ++row) {
    const float* from[] = {
        (is_scalar[kIndex] ? fill(spread[kIndex], *operands[kIndex][row]) : operands[kIndex][row])...};
    float *to = result[row], *const end = to + size;
    do {
      Vector values[kMaxLanes / kLanes];
#pragma GCC unroll 4
      for (int j = 0; j < kMaxLanes / kLanes; ++j)
        values[j] = Function::apply(load(from[kIndex] + j * kLanes)...);
#pragma GCC unroll 4
      for (int j = 0; j < kMaxLanes / kLanes; ++j) store(to + j * kLanes, values[j]);
      ((from[kIndex] += steps[kIndex]), ...);
    } while ((to += kMaxLanes) < end);
  }
}

#define SEQJAX_DEFINE(name, operands, value)                                          \
  struct Function_##name {                                                            \
    static SEQJAX_INLINE Vector apply(Vector a, [[maybe_unused]] Vector b = Vector{}, \
                                      [[maybe_unused]] Vector c = Vector{}) {         \
      return value;                                                                   \
    }                                                                                 \
  };                                                                                  \
  void run_##name(const Task& task, const Tile& tile) {                               \
    elementwise<Function_##name>(task, tile, std::make_index_sequence<operands>());   \
  }
SEQJAX_ELEMENTWISE(SEQJAX_DEFINE)

// Each row is a stream of its own, and going back a descending one, which hardware prefetchers miss.
SEQJAX_INLINE void copy_and_prefetch(float* to, const float* from, int64_t count, const float* later) {
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
    __builtin_prefetch(later + i, 0, 2);
    copy(to + i, from + i, 16);
  }
  __builtin_prefetch(later + count - 1, 0, 2);
  copy(to + i, from + i, count - i);
}

void run_load(const Task& task, const Tile& tile) {
  const Rows result = task.result.in(tile);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const float* from = task.operands[0].far(tile)[row];
    copy_and_prefetch(result[row], from, task.size, from + task.ahead);
  }
}

void run_store(const Task& task, const Tile& tile) {
  const Rows a = task.operands[0].in(tile);
  for (int64_t row = 0; row < tile.rows; ++row) {
    float* to = task.result.far(tile)[row];
    copy_and_prefetch(to, a[row], task.size, to + task.ahead);
  }
}

// For an operand that is used where it lies in the record.
void run_prefetch(const Task& task, const Tile& tile) {
  const Rows a = task.operands[0].far(tile);
  for (int64_t row = 0; row < tile.rows; ++row) {
    for (int64_t i = 0; i < task.size; i += 16) __builtin_prefetch(a[row] + task.ahead + i, 0, 2);
  }
}

// Unlike arithmetic, this writes nothing past its end.
SEQJAX_INLINE void copy_slice(float* to, const float* from, int64_t stride, int64_t length) {
  if (stride == 1) return copy(to, from, length);
  int64_t i = 0;
  for (; !stride && i + kLanes <= length; i += kLanes) store(to + i, splat(*from));
  for (; i < length; ++i) to[i] = from[i * stride];
}

void run_copy(const Task& task, const Tile& tile) {
  const Rows result = task.result.in(tile), a = task.operands[0].in(tile);
  for (int64_t row = 0; row < tile.rows; ++row)
    copy_slice(result[row], a[row], !task.operands[0].scalar, task.size);
}

void run_gather(const Task& task, const Tile& tile) {
  const Rows result = task.result.in(tile), a = task.operands[0].in(tile);
  for (int64_t row = 0; row < tile.rows; ++row) {
    float* to = result[row];
    for (const Slice* slice = task.slices; slice < task.slices + task.count; to += slice++->length)
      copy_slice(to, a[row] + slice->offset, slice->stride, slice->length);
  }
}

SEQJAX_INLINE int64_t integer_at(const float* word) {
  int32_t value;
  std::memcpy(&value, word, sizeof(value));
  return value;
}

// The table is the second operand, and has `count` rows.
void run_lookup(const Task& task, const Tile& tile) {
  const Rows result = task.result.in(tile), a = task.operands[0].in(tile);
  const Matrix table{task.operands[1].data, task.operands[1].stride};
  for (int64_t row = 0; row < tile.rows; ++row) {
    const int64_t index = integer_at(a[row]);
    const bool within = index >= 0 && index < task.count;
    copy_slice(result[row], within ? table[index] : &kNaN, within, task.size);
  }
}

// A row's terms: its elements of a, or of a * b.
template <bool kIsProduct>
struct Terms {
  const float *a, *b;

  SEQJAX_INLINE Terms(const Task& task, const Tile& tile, int64_t row)
      : a(task.operands[0].in(tile)[row]), b(task.operands[kIsProduct].in(tile)[row]) {}
  SEQJAX_INLINE Vector operator[](int64_t i) const {
    return kIsProduct ? load(a + i) * load(b + i) : load(a + i);
  }
};

// Each thread has sums of its own.
template <bool kIsProduct>
void accumulate(const Task& task, const Tile& tile) {
  float* const sums = task.result.in(tile).data;
  const int64_t size = task.size;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const Terms<kIsProduct> terms(task, tile, row);
#pragma GCC unroll 2
    for (int64_t i = 0; i < size; i += kLanes) store(sums + i, load(sums + i) + terms[i]);
  }
}

void run_accumulate(const Task& task, const Tile& tile) {
  task.operands[1].data ? accumulate<true>(task, tile) : accumulate<false>(task, tile);
}

template <class Function, class Terms>
SEQJAX_INLINE float reduce_contiguous(const Terms& terms, int64_t i, int64_t end, float identity) {
  // Four chains hide the latency.
  Vector chains[4] = {splat(identity), splat(identity), splat(identity), splat(identity)};
  for (; i + 4 * kLanes <= end; i += 4 * kLanes) {
#pragma GCC unroll 4
    for (int j = 0; j < 4; ++j) chains[j] = Function::apply(chains[j], terms[i + j * kLanes]);
  }
  Vector total =
      Function::apply(Function::apply(chains[0], chains[1]), Function::apply(chains[2], chains[3]));
  for (; i + kLanes <= end; i += kLanes) total = Function::apply(total, terms[i]);
  if (i < end) total = Function::apply(total, lane_numbers() < int32_t(end - i) ? terms[i] : splat(identity));
  return fold<Function>(total)[0];
}

template <class Function, bool kIsProduct = false>
void reduce(const Task& task, const Tile& tile, float identity) {
  const Rows result = task.result.in(tile);
  const int64_t count = task.count, inner = task.index, size = task.size;
  for (int64_t row = 0; row < tile.rows; ++row) {
    const Terms<kIsProduct> terms(task, tile, row);
    for (int64_t outer = 0; outer < size; outer += inner) {
      float* const to = result[row] + outer;
      const int64_t first = outer * count;
      if (inner == 1) *to = reduce_contiguous<Function>(terms, first, first + count, identity);
      for (int64_t i = 0; inner > 1 && i < inner; i += kLanes) {
        Vector total = terms[first + i];
        for (int64_t k = 1; k < count; ++k) total = Function::apply(total, terms[first + k * inner + i]);
        copy(to + i, reinterpret_cast<const float*>(&total), std::min(kLanes, inner - i));
      }
    }
  }
}

void run_reduce_sum(const Task& task, const Tile& tile) {
  task.operands[1].data ? reduce<Function_add, true>(task, tile, 0) : reduce<Function_add>(task, tile, 0);
}
void run_reduce_max(const Task& task, const Tile& tile) { reduce<Function_max>(task, tile, -kInfinity); }
void run_reduce_min(const Task& task, const Tile& tile) { reduce<Function_min>(task, tile, kInfinity); }

constexpr std::nullptr_t run_matmul{}, run_outer{}, run_scatter{};

#define SEQJAX_ADDRESS(name, operands, value) run_##name,
constexpr decltype(Task::run) kRowWise[] = {SEQJAX_OPERATIONS(SEQJAX_ADDRESS)};
