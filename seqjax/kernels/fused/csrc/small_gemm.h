// A GEMM for matrices that are in the cache, so that none is packed. Rows are padded to whole vectors.

// result = (result, or nothing) + lhs * rhs
struct SmallGemm {
  Matrix result, lhs, rhs;
  int64_t depth;
  bool adds, transposes_lhs;

  void operator()(int64_t rows, int64_t columns) const {
    for (int64_t column = 0, vectors; column < columns; column += vectors * kLanes) {
      vectors = ceil_div(columns - column, kLanes);
      strip<kTileVectors + 1>(rows, column, vectors = vectors > kTileVectors + 1 ? kTileVectors : vectors);
    }
  }

 private:
  template <int kVectors>
  void strip(int64_t rows, int64_t column, int64_t vectors) const {
    if constexpr (kVectors > 1) {
      if (vectors < kVectors) return strip<kVectors - 1>(rows, column, vectors);
    }
    int64_t row = 0;
    for (; row + 4 <= rows; row += 4) tile<4, kVectors>(row, column);
    for (; row < rows; ++row) tile<1, kVectors>(row, column);
  }

  template <int kRows, int kVectors>
  SEQJAX_INLINE void tile(int64_t row, int64_t column) const {
    const int64_t down = transposes_lhs ? 1 : lhs.stride, along = transposes_lhs ? lhs.stride : 1;
    const Matrix to = result.from(row, column);
    const float *left = lhs.data + row * down, *right = rhs.data + column;
    Vector sums[kRows][kVectors] = {};
    for (int64_t k = 0; k < depth; ++k, left += along, right += rhs.stride) {
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 5
        for (int j = 0; j < kVectors; ++j) sums[i][j] += splat(left[i * down]) * load(right + j * kLanes);
      }
    }
    const bool has_addend = adds;
#pragma GCC unroll 4
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 5
      for (int j = 0; j < kVectors; ++j)
        store(to[i] + j * kLanes, has_addend ? sums[i][j] + load(to[i] + j * kLanes) : sums[i][j]);
    }
  }
};
