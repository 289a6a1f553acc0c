// The entry points: XLA's handlers, which check every buffer before a kernel sees it, and a few C functions.

#include <cstring>
#include <new>
#include <string>
#include <string_view>

#include "buffers.h"
#include "problem.h"

namespace seqjax {
namespace {

// Null unless this processor can run it.
const Kernel* find_kernel(std::string_view name) {
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#if defined(SEQJAX_EMULATE_AVX512)
  const bool avx512 = true;
#else
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f");
#endif
  if (name == "avx512" && avx512) return &kAvx512Kernel;
  if (name == "avx2" && avx2) return &kAvx2Kernel;
#endif
  return name == "generic" ? &kGenericKernel : nullptr;
}

bool is_valid(const Sizes& s) {
  return s.cell >= 0 && s.cell < static_cast<int64_t>(CellKind::kCount) && s.outer > 0 && s.steps > 0 &&
         s.inner > 0 && s.features > 0 && s.hidden > 0 && s.chunk >= 0 && s.chunk <= s.steps;
}

bool is_valid(const SoftmaxSizes& s) { return s.tokens > 0 && s.words > 0 && s.features > 0; }

int64_t thread_count(double multiplications, ffi::ThreadPool& xla_pool) {
  // Waking a thread takes about as long as this many multiplications do.
  constexpr double kMinMultiplicationsPerThread = 2e6;
  return std::max(1.0,
                  std::min<double>(xla_pool.num_threads(), multiplications / kMinMultiplicationsPerThread));
}

Weights<float> next_weights(BufferReader& buffers, const Sizes& s, const BufferSizes& buffer_sizes,
                            BufferReader::Presence first) {
  const int64_t width = buffer_sizes.gates * s.hidden;
  float* input = buffers.floats("w_input", {s.features, width}, first);
  const auto rest = input ? BufferReader::kRequired : BufferReader::kAbsent;
  return {input, buffers.floats("w_hidden", {s.hidden, width}, rest), buffers.floats("bias", {width}, rest),
          buffers.floats("hidden_bias", {s.hidden}, buffer_sizes.hidden_bias ? rest : BufferReader::kAbsent)};
}

Problem checked_problem(BufferReader buffers, const Sizes& s, const BufferSizes& buffer_sizes, bool reverse,
                        bool backward) {
  Problem p{};
  static_cast<Sizes&>(p) = s;
  p.reverse = reverse;
  const auto carry = {s.rows(), buffer_sizes.states * s.hidden},
             residuals = {s.rows(), buffer_sizes.residuals_per_row};
  const auto steps = {s.outer, s.steps, s.inner};
  const auto xs = {s.outer, s.steps, s.inner, s.features}, ys = {s.outer, s.steps, s.inner, s.hidden};

  const Weights<float> weights = next_weights(buffers, s, buffer_sizes, BufferReader::kRequired);
  p.weights = {weights.input, weights.hidden, weights.bias, weights.hidden_bias};
  if (s.lookup) {
    p.indices = buffers.next<int32_t>("xs", ffi::S32, {s.outer, s.steps, s.inner, 1});
  } else {
    p.xs = buffers.floats("xs", xs);
  }
  p.mask = buffers.next<bool>("mask", ffi::PRED, steps, BufferReader::kOptional);
  p.resets = buffers.next<bool>("resets", ffi::PRED, steps, BufferReader::kOptional);
  for (int64_t at = 0; s.lookup && at < s.rows() * s.steps; ++at) {
    const bool outside = p.indices[at] < 0 || p.indices[at] >= s.features;
    if (outside && (!p.mask || p.mask[at])) throw InvalidArgument{"xs holds an index out of range"};
  }
  if (backward) {
    p.residuals = buffers.next<float>("residuals", ffi::U32, residuals);
    p.d_final_carry = buffers.floats("d_final_carry", carry);
    p.d_ys = buffers.floats("d_ys", ys, BufferReader::kOptional);
    p.d_weights = next_weights(buffers, s, buffer_sizes, BufferReader::kOptional);
    p.d_carry = buffers.floats("d_carry", carry);
    p.d_xs = buffers.floats("d_xs", xs, s.lookup ? BufferReader::kAbsent : BufferReader::kOptional);
  } else {
    p.carry = buffers.floats("carry", carry);
    p.final_carry = buffers.floats("final_carry", carry);
    p.ys = buffers.floats("ys", ys, BufferReader::kOptional);
    p.residuals = buffers.next<float>("residuals", ffi::U32, residuals, BufferReader::kOptional);
  }
  p.workspace = buffers.next<float>(
      "workspace", ffi::U32, {backward ? buffer_sizes.backward_workspace : buffer_sizes.forward_workspace});
  buffers.finish();
  return p;
}

void unroll(const Kernel& kernel, const Sizes& sizes, const std::vector<Buffer>& buffers, bool reverse,
            bool backward, ffi::ThreadPool& xla_pool) {
  const int64_t groups = buffers[0].dimensions()[0];
  const BufferSizes buffer_sizes = kernel.buffer_sizes(sizes);
  std::vector<Problem> problems;
  for (int64_t group = 0; group < groups; ++group) {
    problems.push_back(checked_problem({buffers, groups, group}, sizes, buffer_sizes, reverse, backward));
  }
  const double work = double(groups) * std::max<int64_t>(sizes.rows() * sizes.steps, 8) * buffer_sizes.gates *
                      sizes.hidden * (sizes.features + sizes.hidden + 32);
  const FlushSubnormals flush;
  ThreadPool pool(xla_pool, thread_count(work, xla_pool));
  run_groups(problems, backward ? kernel.backward : kernel.forward, pool);
}

void softmax(const Kernel& kernel, const SoftmaxSizes& s, BufferReader buffers, ffi::ThreadPool& xla_pool) {
  SoftmaxProblem p{};
  static_cast<SoftmaxSizes&>(p) = s;
  p.states = buffers.floats("states", {s.tokens, s.features});
  p.table = buffers.floats("table", {s.words, s.features});
  p.bias = buffers.floats("bias", {s.words});
  p.targets = buffers.next<int32_t>("targets", ffi::S32, {s.tokens});
  if (s.gradients) p.weights = buffers.floats("weights", {s.tokens});
  p.losses = buffers.floats("losses", {s.tokens});
  if (s.gradients) {
    p.d_states = buffers.floats("d_states", {s.tokens, s.features});
    p.d_table = buffers.floats("d_table", {s.words, s.features});
    p.d_bias = buffers.floats("d_bias", {s.words});
  }
  p.workspace = buffers.next<float>("workspace", ffi::U32, {kernel.softmax_workspace(s)});
  buffers.finish();
  if (std::any_of(p.targets, p.targets + s.tokens, [&](int32_t word) { return word < 0 || word >= s.words; }))
    throw InvalidArgument{"targets holds an index out of range"};
  const FlushSubnormals flush;
  ThreadPool pool(xla_pool, thread_count(double(s.tokens) * s.words * s.features, xla_pool));
  kernel.softmax(p, pool);
}

// Calls `work(kernel, sizes)` if both are valid, and turns exceptions into XLA's errors.
template <class SizesType, class Work>
ffi::Error checked(std::string_view instructions, ffi::Span<const int64_t> numbers, const Work& work) try {
  const Kernel* kernel = find_kernel(instructions);
  if (!kernel) throw InvalidArgument{"this processor cannot run the " + std::string(instructions) + " build"};
  SizesType sizes{};
  if (numbers.size() * sizeof(int64_t) == sizeof(sizes)) std::memcpy(&sizes, numbers.begin(), sizeof(sizes));
  if (!is_valid(sizes)) throw InvalidArgument{"the sizes are out of range"};
  work(*kernel, sizes);
  return ffi::Error::Success();
} catch (const InvalidArgument& error) {
  return ffi::Error::InvalidArgument("seqjax's fused kernel: " + error.message);
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "seqjax's fused kernel is out of memory");
}

ffi::Error handle(ffi::ThreadPool xla_pool, std::string_view instructions, ffi::Span<const int64_t> numbers,
                  bool reverse, bool backward, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return checked<Sizes>(instructions, numbers, [&](const Kernel& kernel, const Sizes& sizes) {
    unroll(kernel, sizes, all_buffers(arguments, results), reverse, backward, xla_pool);
  });
}

ffi::Error handle_softmax(ffi::ThreadPool xla_pool, std::string_view instructions,
                          ffi::Span<const int64_t> numbers, ffi::RemainingArgs arguments,
                          ffi::RemainingRets results) {
  return checked<SoftmaxSizes>(instructions, numbers, [&](const Kernel& kernel, const SoftmaxSizes& sizes) {
    softmax(kernel, sizes, {all_buffers(arguments, results), 1, 0}, xla_pool);
  });
}

}  // namespace
}  // namespace seqjax

#define SEQJAX_TEXT(token) SEQJAX_QUOTE(token)
#define SEQJAX_QUOTE(token) #token

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(seqjax_handler, seqjax::handle,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<std::string_view>("instructions")
                                  .Attr<xla::ffi::Span<const int64_t>>("sizes")
                                  .Attr<bool>("reverse")
                                  .Attr<bool>("backward")
                                  .RemainingArgs()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(seqjax_softmax_handler, seqjax::handle_softmax,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::ThreadPool>()
                                  .Attr<std::string_view>("instructions")
                                  .Attr<xla::ffi::Span<const int64_t>>("sizes")
                                  .RemainingArgs()
                                  .RemainingRets());

extern "C" const char* seqjax_sources_sha256() { return SEQJAX_TEXT(SEQJAX_SOURCES_SHA256); }

extern "C" const char* seqjax_jaxlib_version() { return SEQJAX_TEXT(SEQJAX_JAXLIB_VERSION); }

extern "C" bool seqjax_can_run(const char* instructions) { return seqjax::find_kernel(instructions); }

extern "C" bool seqjax_buffer_sizes(const char* instructions, const seqjax::Sizes* sizes,
                                    seqjax::BufferSizes* buffer_sizes) {
  const seqjax::Kernel* kernel = seqjax::find_kernel(instructions);
  if (!kernel || !seqjax::is_valid(*sizes)) return false;
  *buffer_sizes = kernel->buffer_sizes(*sizes);
  return true;
}

// In floats, or 0 if the call would be refused.
extern "C" int64_t seqjax_softmax_workspace(const char* instructions, const seqjax::SoftmaxSizes* sizes) {
  const seqjax::Kernel* kernel = seqjax::find_kernel(instructions);
  return kernel && seqjax::is_valid(*sizes) ? kernel->softmax_workspace(*sizes) : 0;
}

#pragma GCC visibility pop
