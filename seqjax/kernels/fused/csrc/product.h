// The matrix product. Each element is summed in one order, whatever tile or thread it falls to.

constexpr int kTileRows = 6;
constexpr int64_t kPanel = kTileVectors * kLanes;
// A panel of this depth, and this many floats of the left side, stay in a core's own caches.
constexpr int64_t kMostDepth = 256, kMostLeftFloats = 48 * 1024;

struct Matrix {
  float* data;
  int64_t stride;

  float* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {data + row * stride + column, stride}; }
};

// The right side of a product, as contiguous panels of `kPanel` columns. It is padded to whole vectors.
struct Panels {
  const float* data;
  int64_t panel_stride;
  int64_t first = 0;  // the column to start at, a multiple of `kLanes`

  Panels from(int64_t row, int64_t column) const {
    column += first;
    return {data + row * kPanel + column / kPanel * panel_stride, panel_stride, column % kPanel};
  }
};

struct Product {
  Matrix left;
  Panels right;
  Matrix result;
  Matrix addend;  // may be null, the result itself, or one row with a stride of zero
};

// `count` tiles of `kRows` rows and `kVectors` vectors, one below another, each summed in registers.
template <int kRows, int kVectors>
void multiply_tiles(const Product& p, int64_t row, int64_t count, int64_t depth, const float* ahead,
                    int64_t pace) {
  const int64_t left_stride = p.left.stride, panel_stride = p.right.panel_stride;
  const Matrix result = p.result, addend = p.addend;
  for (; count > 0; --count, row += kRows) {
    const float *left = p.left[row], *right = p.right.data + p.right.first;
    Vector sums[kRows][kVectors] = {};
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 16
      for (int j = 0; j < kVectors * kLanes; j += 16) __builtin_prefetch(result[row + i] + j);
    }
#pragma GCC unroll 4
    for (int64_t k = 0; k < depth; ++k, ++left, right += kPanel, ahead += pace) {
      __builtin_prefetch(ahead, 0, 2);
      Vector columns[kVectors];
#pragma GCC unroll 16
      for (int j = 0; j < kVectors; ++j)
        columns[j] = load(right + j / kTileVectors * panel_stride + j % kTileVectors * kLanes);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        const Vector factor = splat(left[i * left_stride]);
#pragma GCC unroll 16
        for (int j = 0; j < kVectors; ++j) sums[i][j] += factor * columns[j];
      }
    }
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 16
      for (int j = 0; j < kVectors; ++j) {
        if (addend.data) sums[i][j] += load(addend[row + i] + j * kLanes);
        store(result[row + i] + j * kLanes, sums[i][j]);
      }
    }
  }
}

using Tiles = void (*)(const Product&, int64_t, int64_t, int64_t, const float*, int64_t);

template <int... kIndex>
constexpr std::array<Tiles, sizeof...(kIndex)> tile_table(std::integer_sequence<int, kIndex...>) {
  return {multiply_tiles<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}

// `vectors` vectors of one panel against `rows` rows, in tiles of nearly equal height.
inline void multiply_panel(const Product& p, int64_t rows, int64_t vectors, int64_t depth) {
  static constexpr auto kTable = tile_table(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  const int64_t tiles = divide_up(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  // Between them the tiles fetch the next panel, so that none has to wait for all of it.
  const float* next = p.right.data + p.right.panel_stride;
  const int64_t pace = divide_up(kPanel, tiles);
  if (taller) kTable[height * kTileVectors + vectors - 1](p, 0, taller, depth, next, pace);
  kTable[(height - 1) * kTileVectors + vectors - 1](p, taller * (height + 1), tiles - taller, depth,
                                                    next + taller * depth * pace, pace);
}

// The columns short of a whole vector go through a padded copy.
inline void multiply_ragged_edge(const Product& p, int64_t rows, int64_t columns, int64_t depth) {
  constexpr int64_t kHeight = 4 * kTileRows;
  float padded[kHeight][kLanes];
  for (int64_t row = 0; row < rows; row += kHeight) {
    const int64_t height = std::min(kHeight, rows - row);
    multiply_panel({p.left.from(row), p.right, {padded[0], kLanes}, {}}, height, 1, depth);
    for (int64_t i = 0; i < height; ++i) {
      if (p.addend.data) add(padded[i], p.addend[row + i], columns);
      copy(p.result[row + i], padded[i], columns);
    }
  }
}

// Few rows leave registers idle and sums waiting on each other, so their tiles span several panels.
constexpr int wide_tile_vectors(int rows) { return rows == 1 ? 8 : rows <= 3 ? 2 * kTileVectors : 0; }

// result[rows, columns] = addend + left[rows, depth] * right[depth, columns]
inline void multiply(const Product& whole, int64_t rows, int64_t columns, int64_t depth) {
  static constexpr Tiles kWide[] = {multiply_tiles<1, wide_tile_vectors(1)>,
                                    multiply_tiles<2, wide_tile_vectors(2)>,
                                    multiply_tiles<3, wide_tile_vectors(3)>};
  const int64_t slice = divide_up(depth, divide_up(depth, kMostDepth));
  const int64_t band = round_up(divide_up(rows, divide_up(rows * slice, kMostLeftFloats)), kTileRows);
  for (int64_t k = 0; k < depth; k += slice) {
    const int64_t deep = std::min(slice, depth - k);
    const Matrix addend = k ? whole.result : whole.addend;
    for (int64_t row = 0; row < rows; row += band) {
      const int64_t height = std::min(band, rows - row), wide = wide_tile_vectors(height) * kLanes;
      for (int64_t column = 0, width; column < columns; column += width) {
        const Product p{whole.left.from(row, k), whole.right.from(k, column), whole.result.from(row, column),
                        addend.data ? addend.from(row, column) : addend};
        width = columns - column;
        if (wide && width >= wide && !p.right.first) {
          width = wide;
          kWide[height - 1](p, 0, 1, deep, p.right.data, 0);
        } else if (width >= kLanes) {
          width = std::min(kPanel - p.right.first, width / kLanes * kLanes);
          multiply_panel(p, height, width / kLanes, deep);
        } else {
          multiply_ragged_edge(p, height, width, deep);
        }
      }
    }
  }
}
