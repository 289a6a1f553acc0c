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

int64_t threads_for(double multiplications, ffi::ThreadPool& pool) {
  // Waking a thread takes about as long as this many multiplications do.
  constexpr double kWorthAThread = 2e6;
  return std::max(1.0, std::min<double>(pool.num_threads(), multiplications / kWorthAThread));
}

Weights<float> next_weights(Buffers& buffers, const Sizes& s, const Needs& needs, Buffers::Presence first) {
  const int64_t width = needs.gates * s.hidden;
  float* input = buffers.floats("w_input", {s.features, width}, first);
  const auto rest = input ? Buffers::kRequired : Buffers::kAbsent;
  return {input, buffers.floats("w_hidden", {s.hidden, width}, rest), buffers.floats("bias", {width}, rest),
          buffers.floats("hidden_bias", {s.hidden}, needs.hidden_bias ? rest : Buffers::kAbsent)};
}

Problem checked_problem(Buffers buffers, const Sizes& s, const Needs& needs, bool reverse, bool backward) {
  Problem p{};
  static_cast<Sizes&>(p) = s;
  p.reverse = reverse;
  const auto carry = {s.rows(), needs.states * s.hidden}, saved = {s.rows(), needs.saved_per_row};
  const auto steps = {s.outer, s.steps, s.inner};
  const auto xs = {s.outer, s.steps, s.inner, s.features}, ys = {s.outer, s.steps, s.inner, s.hidden};

  const Weights<float> weights = next_weights(buffers, s, needs, Buffers::kRequired);
  p.weights = {weights.input, weights.hidden, weights.bias, weights.hidden_bias};
  if (s.lookup) {
    p.indices = buffers.next<int32_t>("xs", ffi::S32, {s.outer, s.steps, s.inner, 1});
  } else {
    p.xs = buffers.floats("xs", xs);
  }
  p.mask = buffers.next<bool>("mask", ffi::PRED, steps, Buffers::kOptional);
  p.resets = buffers.next<bool>("resets", ffi::PRED, steps, Buffers::kOptional);
  for (int64_t at = 0; s.lookup && at < s.rows() * s.steps; ++at) {
    const bool outside = p.indices[at] < 0 || p.indices[at] >= s.features;
    if (outside && (!p.mask || p.mask[at])) throw Invalid{"xs holds an index out of range"};
  }
  if (backward) {
    p.saved = buffers.next<float>("saved", ffi::U32, saved);
    p.d_final_carry = buffers.floats("d_final_carry", carry);
    p.d_ys = buffers.floats("d_ys", ys, Buffers::kOptional);
    p.d_weights = next_weights(buffers, s, needs, Buffers::kOptional);
    p.d_carry = buffers.floats("d_carry", carry);
    p.d_xs = buffers.floats("d_xs", xs, s.lookup ? Buffers::kAbsent : Buffers::kOptional);
  } else {
    p.carry = buffers.floats("carry", carry);
    p.final_carry = buffers.floats("final_carry", carry);
    p.ys = buffers.floats("ys", ys, Buffers::kOptional);
    p.saved = buffers.next<float>("saved", ffi::U32, saved, Buffers::kOptional);
  }
  p.workspace = buffers.next<float>("workspace", ffi::U32,
                                    {backward ? needs.backward_workspace : needs.forward_workspace});
  buffers.finish();
  return p;
}

void run_groups(const std::vector<Problem>& problems, void (*pass)(const Problem&, Team&), int64_t gates,
                ffi::ThreadPool& pool) {
  const Problem& p = problems[0];
  const int64_t groups = problems.size();
  const double work = double(groups) * std::max<int64_t>(p.rows() * p.steps, 8) * gates * p.hidden *
                      (p.features + p.hidden + 32);
  const FlushSubnormals flush;
  Team team(pool, threads_for(work, pool));
  if (groups < 4 * team.size() && groups % team.size()) {
    for (const Problem& problem : problems) pass(problem, team);
    return;
  }
  std::atomic<bool> out_of_memory{false};
  team.split(groups, 1, team.size(), [&](Range some) {
    Team alone;
    try {
      for (int64_t group = some.begin; group < some.end; ++group) pass(problems[group], alone);
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  });
  if (out_of_memory) throw std::bad_alloc();
}

void unroll(const Kernel& kernel, const Sizes& sizes, const std::vector<Buffer>& buffers, bool reverse,
            bool backward, ffi::ThreadPool& pool) {
  const int64_t groups = buffers[0].dimensions()[0];
  const Needs needs = kernel.needs(sizes);
  std::vector<Problem> problems;
  for (int64_t group = 0; group < groups; ++group) {
    problems.push_back(checked_problem({buffers, groups, group}, sizes, needs, reverse, backward));
  }
  if (groups) run_groups(problems, backward ? kernel.backward : kernel.forward, needs.gates, pool);
}

void softmax(const Kernel& kernel, const SoftmaxSizes& s, Buffers buffers, ffi::ThreadPool& pool) {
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
    throw Invalid{"targets holds an index out of range"};
  const FlushSubnormals flush;
  Team team(pool, threads_for(double(s.tokens) * s.words * s.features, pool));
  kernel.softmax(p, team);
}

// Calls `work(kernel, sizes)` if both are in order, and turns exceptions into XLA's errors.
template <class SomeSizes, class Work>
ffi::Error checked(std::string_view instructions, ffi::Span<const int64_t> numbers, const Work& work) try {
  const Kernel* kernel = find_kernel(instructions);
  if (!kernel) throw Invalid{"this processor cannot run the " + std::string(instructions) + " build"};
  SomeSizes sizes{};
  if (numbers.size() * sizeof(int64_t) == sizeof(sizes)) std::memcpy(&sizes, numbers.begin(), sizeof(sizes));
  if (!is_valid(sizes)) throw Invalid{"the sizes are out of range"};
  work(*kernel, sizes);
  return ffi::Error::Success();
} catch (const Invalid& error) {
  return ffi::Error::InvalidArgument("seqjax's fused kernel: " + error.message);
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "seqjax's fused kernel is out of memory");
}

ffi::Error handle(ffi::ThreadPool pool, std::string_view instructions, ffi::Span<const int64_t> numbers,
                  bool reverse, bool backward, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return checked<Sizes>(instructions, numbers, [&](const Kernel& kernel, const Sizes& sizes) {
    unroll(kernel, sizes, all_buffers(arguments, results), reverse, backward, pool);
  });
}

ffi::Error handle_softmax(ffi::ThreadPool pool, std::string_view instructions,
                          ffi::Span<const int64_t> numbers, ffi::RemainingArgs arguments,
                          ffi::RemainingRets results) {
  return checked<SoftmaxSizes>(instructions, numbers, [&](const Kernel& kernel, const SoftmaxSizes& sizes) {
    softmax(kernel, sizes, {all_buffers(arguments, results), 1, 0}, pool);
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

extern "C" bool seqjax_needs(const char* instructions, const seqjax::Sizes* sizes, seqjax::Needs* needs) {
  const seqjax::Kernel* kernel = seqjax::find_kernel(instructions);
  if (!kernel || !seqjax::is_valid(*sizes)) return false;
  *needs = kernel->needs(*sizes);
  return true;
}

// In floats, or 0 if the call would be refused.
extern "C" int64_t seqjax_softmax_workspace(const char* instructions, const seqjax::SoftmaxSizes* sizes) {
  const seqjax::Kernel* kernel = seqjax::find_kernel(instructions);
  return kernel && seqjax::is_valid(*sizes) ? kernel->softmax_workspace(*sizes) : 0;
}

#pragma GCC visibility pop
