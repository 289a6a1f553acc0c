// The interpreter's operations. Python reads their names from the library, so this is the only list.
#pragma once

// Each is a name, a number of operands, and its value on the vectors a, b and c. A boolean is 0.0f or 1.0f,
// and an integer keeps its own bits.
// clang-format off
#define SEQJAX_ELEMENTWISE(X) \
  X(add, 2, a + b) \
  X(sub, 2, a - b) \
  X(mul, 2, a * b) \
  X(div, 2, a / b) \
  X(max, 2, maximum(a, b)) \
  X(min, 2, minimum(a, b)) \
  X(neg, 1, -a) \
  X(abs, 1, magnitude(a)) \
  X(sign, 1, a > 0.0f ? splat(1) : a < 0.0f ? splat(-1) : a) \
  X(floor, 1, floor(a)) \
  X(round_to_even, 1, round_to_even(a)) \
  X(round_to_bfloat16, 1, round_to_bfloat16(a)) \
  X(mul_add, 3, a * b + c) \
  X(mul_sub, 3, a * b - c) \
  X(select, 3, a != 0.0f ? c : b) \
  X(lt, 2, truth(a < b)) \
  X(le, 2, truth(a <= b)) \
  X(eq, 2, truth(a == b)) \
  X(ne, 2, truth(a != b)) \
  X(sqrt, 1, sqrt(a)) \
  X(rsqrt, 1, 1.0f / sqrt(a)) \
  X(exp, 1, exp(a)) \
  X(expm1, 1, expm1(a)) \
  X(log, 1, log(a)) \
  X(log1p, 1, log1p(a)) \
  X(logistic, 1, sigmoid(a)) \
  X(add_logistic, 2, sigmoid(a + b)) \
  X(logistic_gradient, 2, a * (b * (1.0f - b))) \
  X(mul_logistic_gradient, 3, a * b * (c * (1.0f - c))) \
  X(tanh, 1, tanh(a)) \
  X(add_tanh, 2, tanh(a + b)) \
  X(tanh_gradient, 2, a * ((1.0f - b) * (1.0f + b))) \
  X(mul_tanh_gradient, 3, a * b * ((1.0f - c) * (1.0f + c))) \
  X(erf, 1, erf(a)) \
  X(erfc, 1, erfc(a)) \
  X(sin, 1, sine<0>(a)) \
  X(cos, 1, sine<1>(a)) \
  X(asinh, 1, asinh(a)) \
  X(asin, 1, each_lane(::asinf, a)) \
  X(acos, 1, each_lane(::acosf, a)) \
  X(pow, 2, each_lane(::powf, a, b)) \
  X(atan2, 2, each_lane(::atan2f, a, b)) \
  X(rem, 2, each_lane(::fmodf, a, b)) \
  X(round, 1, each_lane(::roundf, a)) \
  X(integer_add, 2, (Vector)((Bits)a + (Bits)b)) \
  X(integer_sub, 2, (Vector)((Bits)a - (Bits)b)) \
  X(integer_mul, 2, (Vector)((Bits)a * (Bits)b)) \
  X(integer_and, 2, (Vector)((Bits)a & (Bits)b)) \
  X(integer_div, 2, (Vector)quotient((Integers)a, (Integers)b)) \
  X(integer_rem, 2, (Vector)remainder((Integers)a, (Integers)b)) \
  X(integer_lt, 2, truth((Integers)a < (Integers)b)) \
  X(integer_le, 2, truth((Integers)a <= (Integers)b)) \
  X(integer_eq, 2, truth((Integers)a == (Integers)b)) \
  X(integer_ne, 2, truth((Integers)a != (Integers)b)) \
  X(float_to_integer, 1, (Vector)truncate(a)) \
  X(integer_to_float, 1, __builtin_convertvector((Integers)a, Vector))

// Those whose operands may be broadcast in any way that program.h describes.
#define SEQJAX_BROADCASTING(X) X(add, 2) X(sub, 2) X(mul, 2) X(div, 2) X(mul_add, 3) X(mul_sub, 3)

// program.h says what each of these reads and writes.
#define SEQJAX_OTHERS(X) \
  X(load, 1, ) X(store, 1, ) X(prefetch, 1, ) X(copy, 1, ) X(gather, 1, ) X(lookup, 1, ) X(accumulate, 2, ) \
  X(reduce_sum, 2, ) X(reduce_max, 1, ) X(reduce_min, 1, ) \
  X(matmul, 2, ) X(outer, 2, ) X(scatter, 2, )
// clang-format on

#define SEQJAX_OPERATIONS(X) SEQJAX_ELEMENTWISE(X) SEQJAX_OTHERS(X)
