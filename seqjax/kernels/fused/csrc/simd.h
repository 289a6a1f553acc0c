// Vectors of `kLanes` floats, and the activation functions on them.

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
// Clang ignores a lowered alignment on `using`.
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef float Float4 __attribute__((vector_size(16), aligned(4), may_alias));

#define SEQJAX_INLINE inline __attribute__((always_inline))

SEQJAX_INLINE Vector load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
SEQJAX_INLINE void store(float* to, Vector value) { *reinterpret_cast<Unaligned*>(to) = value; }
SEQJAX_INLINE Vector splat(float value) { return value - Vector{}; }

// For short rows, where a call to memcpy or memset would cost as much as the work.
SEQJAX_INLINE void copy(float* to, const float* from, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
  for (; i < count; ++i) to[i] = from[i];
}

SEQJAX_INLINE void add(float* to, const float* from, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(to + i) + load(from + i));
  for (; i < count; ++i) to[i] += from[i];
}

SEQJAX_INLINE void zero(float* to, int64_t count) {
  if (count > 0) std::memset(to, 0, count * sizeof(float));
}

// to[k * stride + j] = from(j)[k], for `rows` rows of `count` floats.
template <class Rows>
void transpose(float* to, int64_t stride, int64_t rows, int64_t count, const Rows& from) {
  const int64_t tiled_rows = rows / 4 * 4, tiled_count = count / 4 * 4;
  // A cache line of each row at a time, so that the lines being written are few.
  for (int64_t first = 0; first < tiled_count; first += 16) {
    for (int64_t j = 0; j < tiled_rows; j += 4) {
      const float *a = from(j), *b = from(j + 1), *c = from(j + 2), *d = from(j + 3);
      for (int64_t k = first; k < std::min(first + 16, tiled_count); k += 4) {
        const Float4 va = *(const Float4*)(a + k), vb = *(const Float4*)(b + k), vc = *(const Float4*)(c + k),
                     vd = *(const Float4*)(d + k);
        const Float4 ab_low = SEQJAX_SHUFFLE(va, vb, 0, 4, 1, 5),
                     ab_high = SEQJAX_SHUFFLE(va, vb, 2, 6, 3, 7);
        const Float4 cd_low = SEQJAX_SHUFFLE(vc, vd, 0, 4, 1, 5),
                     cd_high = SEQJAX_SHUFFLE(vc, vd, 2, 6, 3, 7);
        float* tile = to + k * stride + j;
        *(Float4*)tile = SEQJAX_SHUFFLE(ab_low, cd_low, 0, 1, 4, 5);
        *(Float4*)(tile + stride) = SEQJAX_SHUFFLE(ab_low, cd_low, 2, 3, 6, 7);
        *(Float4*)(tile + 2 * stride) = SEQJAX_SHUFFLE(ab_high, cd_high, 0, 1, 4, 5);
        *(Float4*)(tile + 3 * stride) = SEQJAX_SHUFFLE(ab_high, cd_high, 2, 3, 6, 7);
      }
    }
  }
  for (int64_t j = tiled_count < count ? 0 : tiled_rows; j < rows; ++j) {
    const float* row = from(j);
    for (int64_t k = j < tiled_rows ? tiled_count : 0; k < count; ++k) to[k * stride + j] = row[k];
  }
}

// Comparisons with NaN are false, so it passes through.
SEQJAX_INLINE Vector clamp(Vector x, float low, float high) {
  x = splat(low) > x ? splat(low) : x;
  return splat(high) < x ? splat(high) : x;
}

// exp(x) = scale * (1 + expm1), for x from -87 to 88.
struct Exponential {
  Vector scale, expm1;
};

SEQJAX_INLINE Exponential exponential(Vector x) {
  // Adding 1.5 * 2^23 rounds to a whole number n and leaves it, with the exponent's bias, in the low bits.
  constexpr float kMagicBias = 12582912.0f + 127.0f, kLog2E = 1.44269504f;
  // Cody-Waite reduction: ln 2 in two parts, the first so short that its product with n is exact.
  constexpr float kLn2High = 0.693145752f, kLn2Low = 1.42860677e-6f;
  const Vector rounded = x * kLog2E + kMagicBias, n = rounded - kMagicBias;
  const Vector r = x - n * kLn2High - n * kLn2Low;
  // The Taylor series, whose next term is under 6e-9 for |r| up to ln 2 / 2.
  const Vector r2 = r * r;
  const Vector tail = (1.0f / 2 + r * (1.0f / 6)) +
                      r2 * ((1.0f / 24 + r * (1.0f / 120)) + r2 * (1.0f / 720 + r * (1.0f / 5040)));
  return {(Vector)((Bits)rounded << 23), r + r2 * tail};
}

SEQJAX_INLINE Vector sigmoid(Vector x) {
  const Exponential e = exponential(clamp(-x, -87.0f, 88.0f));
  return 1.0f / (e.scale * e.expm1 + (e.scale + 1.0f));
}

// By way of exp(2x) - 1, which keeps its relative accuracy near zero.
SEQJAX_INLINE Vector tanh(Vector x) {
  const Exponential e = exponential(clamp(x + x, -20.0f, 20.0f));
  const Vector expm1 = e.scale * e.expm1 + (e.scale - 1.0f);
  return expm1 / (expm1 + 2.0f);
}
