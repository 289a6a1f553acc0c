// Vectors of `kLanes` floats, and the activation functions on them.

using Vector = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Unaligned = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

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

SEQJAX_INLINE void prefetch(const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += 16) __builtin_prefetch(from + i);
}

// Comparisons with NaN are false, so it passes through.
SEQJAX_INLINE Vector clamp(Vector x, float low, float high) {
  x = splat(low) > x ? splat(low) : x;
  return splat(high) < x ? splat(high) : x;
}

// exp(x) = scale * (1 + excess), for x from -87 to 88.
struct Exponential {
  Vector scale, excess;
};

SEQJAX_INLINE Exponential exponential(Vector x) {
  // Adding 1.5 * 2^23 rounds to a whole number n and leaves it, with the exponent's bias, in the low bits.
  constexpr float kRounder = 12582912.0f + 127.0f, kLog2E = 1.44269504f;
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr float kLn2High = 0.693145752f, kLn2Low = 1.42860677e-6f;
  const Vector rounded = x * kLog2E + kRounder, n = rounded - kRounder;
  const Vector r = x - n * kLn2High - n * kLn2Low;
  // Taylor's series, whose next term is under 6e-9 for |r| up to ln 2 / 2.
  const Vector r2 = r * r;
  const Vector tail = (1.0f / 2 + r * (1.0f / 6)) + r2 * ((1.0f / 24 + r * (1.0f / 120)) + r2 * (1.0f / 720 + r * (1.0f / 5040)));
  return {(Vector)((Bits)rounded << 23), r + r2 * tail};
}

SEQJAX_INLINE Vector sigmoid(Vector x) {
  const Exponential e = exponential(clamp(-x, -87.0f, 88.0f));
  return 1.0f / (e.scale * e.excess + (e.scale + 1.0f));
}

// By way of exp(2x) - 1, which keeps its relative accuracy near zero.
SEQJAX_INLINE Vector tanh(Vector x) {
  const Exponential e = exponential(clamp(x + x, -20.0f, 20.0f));
  const Vector less_one = e.scale * e.excess + (e.scale - 1.0f);
  return less_one / (less_one + 2.0f);
}
