// Operations on operands that are broadcast, as a matrix state's keys and values are. None is written out.

// Walks an operand, a segment of the result at a time. In a segment it is contiguous or one element.
class Cursor {
 public:
  SEQJAX_INLINE Cursor(const Place& place, const float* first, int64_t segment)
      : at_(first),
        step_(place.run == 1 ? 0 : segment),
        segments_((place.run == 1 ? place.repeats : place.run) / segment),
        rounds_(place.run == 1 ? 1 : place.repeats) {}

  template <bool kIsScalar>
  SEQJAX_INLINE Vector get(int64_t i) const {
    return kIsScalar ? splat(*at_) : load(at_ + i);
  }

  template <bool kIsScalar>
  SEQJAX_INLINE void advance() {
    if (!kIsScalar) at_ += step_;
    if (--segments_left_) return;
    segments_left_ = segments_;
    if (kIsScalar) {
      ++at_;
    } else if (--rounds_left_) {
      at_ -= segments_ * step_;
    } else {
      rounds_left_ = rounds_;
    }
  }

 private:
  const float* at_;
  int64_t step_, segments_, rounds_, segments_left_ = segments_, rounds_left_ = rounds_;
};

// A bit of `kScalars` is set for each operand that is one element in a segment.
template <class Function, int kScalars, size_t... kIndex>
void in_segments(const Task& task, const Tile& tile, std::index_sequence<kIndex...>) {
  const int64_t segment = task.count;
  for (int64_t row = 0; row < tile.rows; ++row) {
    Cursor from[] = {Cursor(task.operands[kIndex], task.operands[kIndex].in(tile)[row], segment)...};
    for (float *to = task.result.in(tile)[row], *const end = to + task.size; to < end; to += segment) {
      // The last vector overlaps the one before it.
      for (int64_t i = 0; i + kLanes < segment; i += kLanes)
        store(to + i, Function::apply(from[kIndex].template get<(kScalars >> kIndex & 1)>(i)...));
      store(to + segment - kLanes,
            Function::apply(from[kIndex].template get<(kScalars >> kIndex & 1)>(segment - kLanes)...));
      (from[kIndex].template advance<(kScalars >> kIndex & 1)>(), ...);
    }
  }
}

template <class Function, int kOperands, int kScalars = (1 << kOperands) - 1>
void run_in_segments(const Task& task, const Tile& tile) {
  if constexpr (kScalars > 0) {
    int scalars = 0;
    for (int i = 0; i < kOperands; ++i) scalars |= (task.operands[i].run == 1) << i;
    if (scalars != kScalars) return run_in_segments<Function, kOperands, kScalars - 1>(task, tile);
  }
  in_segments<Function, kScalars>(task, tile, std::make_index_sequence<kOperands>());
}

// `kVectors` vectors of Σ b[k] a[k], where the rows of a are `stride` apart.
template <int kVectors>
SEQJAX_INLINE void weighted_sum(float* to, const float* a, const float* b, int64_t count, int64_t stride) {
  Vector totals[kVectors] = {};
  for (int64_t k = 0; k < count; ++k, a += stride) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) totals[j] += load(a + j * kLanes) * splat(b[k]);
  }
#pragma GCC unroll 4
  for (int j = 0; j < kVectors; ++j) store(to + j * kLanes, totals[j]);
}

// Each matrix of a times a vector of b: from the left, or if the sum is over the last axis from the right.
void run_matrix_vector(const Task& task, const Tile& tile) {
  const int64_t count = task.count, inner = task.index, repeats = task.operands[1].repeats;
  for (int64_t row = 0; row < tile.rows; ++row) {
    Terms<true> terms(task, tile, row);
    for (float *to = task.result.in(tile)[row], *const end = to + task.size; to < end; terms.b += count) {
      if (inner == 1) {
        for (int64_t i = 0; i < repeats; ++i, terms.a += count)
          *to++ = reduce_contiguous<Function_add>(terms, 0, count, 0);
        continue;
      }
      int64_t i = 0;
      for (; i + 4 * kLanes <= inner; i += 4 * kLanes)
        weighted_sum<4>(to + i, terms.a + i, terms.b, count, inner);
      for (; i + 2 * kLanes <= inner; i += 2 * kLanes)
        weighted_sum<2>(to + i, terms.a + i, terms.b, count, inner);
      for (; i < inner; i += kLanes) {
        const int64_t first = std::min(i, inner - kLanes);
        weighted_sum<1>(to + first, terms.a + first, terms.b, count, inner);
      }
      to += inner, terms.a += count * inner;
    }
  }
}

// For an instruction that `is_broadcast`.
inline decltype(Task::run) broadcasting(Op op) {
#define SEQJAX_CASE(name, operands) \
  if (op == Op::name) return run_in_segments<Function_##name, operands>;
  SEQJAX_BROADCASTING(SEQJAX_CASE)
  return run_matrix_vector;
}
