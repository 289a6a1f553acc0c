// The entry points: XLA's handlers, which check every buffer before a kernel sees it, and a few C functions.

#include <cstdio>
#include <cstring>
#include <mutex>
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
  return s.outer > 0 && s.steps > 0 && s.inner > 0 && s.chunk >= 0 && s.chunk <= s.steps;
}

bool is_valid(const SoftmaxSizes& s) { return s.tokens > 0 && s.words > 0 && s.features > 0; }

bool are_sizes(std::initializer_list<int64_t> numbers, int64_t least = 1, int64_t most = 1 << 16) {
  return std::min(numbers) >= least && std::max(numbers) <= most;
}

bool is_valid(const AttentionSizes& s) {
  return are_sizes({s.steps, s.window}, 1, 1 << 29) && are_sizes({s.heads, s.size}) &&
         are_sizes({s.gradients}, 0, 1);
}

bool is_valid(const ChunkwiseSizes& s) {
  return are_sizes({s.steps}, 1, 1 << 29) && are_sizes({s.heads, s.key_size, s.value_size}) &&
         are_sizes({s.delta, s.reverse, s.has_mask, s.has_resets, s.gradients}, 0, 1);
}

int64_t available(ffi::ThreadPool& xla_pool) { return std::max<int64_t>(xla_pool.num_threads(), 1); }

Problem checked_problem(BufferReader buffers, const Program& program, const Sizes& s, int64_t workspace) {
  Problem p{s, &program, std::vector<float*>(program.buffers.size()), nullptr, nullptr, nullptr};
  const auto read = [&](Kind kind, const char* name) {
    for (const int64_t index : program.all(kind)) {
      const int64_t width = program.width(index);
      if (kind == kInput || kind == kOutput) {
        p.arrays[index] = buffers.floats(name, {s.outer, s.steps, s.inner, width});
      } else if (kind == kMask || kind == kResets) {
        (kind == kMask ? p.mask : p.resets) =
            buffers.next<bool>(name, ffi::PRED, {s.outer, s.steps, s.inner});
      } else if (kind == kRecord) {
        p.arrays[index] = buffers.next<float>(name, ffi::U32, {s.rows(), s.residuals});
      } else if (kind == kVectors || kind == kMatrix || kind == kSums || kind == kTotal) {
        p.arrays[index] = buffers.floats(name, {width});
      } else {
        p.arrays[index] = buffers.floats(name, {s.rows(), width});
      }
    }
  };
  read(kVectors, "the array of vectors"), read(kMatrix, "a matrix"), read(kInput, "an input");
  read(kState, "the carry"), read(kInitial, "the initial carry"), read(kMask, "mask"),
      read(kResets, "resets");
  if (program.is_backward()) read(kRecord, "the array of residuals");
  buffers.finish_operands();
  read(kSums, "the array of sums"), read(kTotal, "a matrix's gradient"), read(kOutput, "an output");
  read(kNext, "the final carry"), read(kInitialGradient, "the initial carry's gradient");
  if (!program.is_backward()) read(kRecord, "the array of residuals");
  p.workspace = buffers.next<float>("the workspace", ffi::U32, {workspace});
  buffers.finish();
  return p;
}

Program checked_program(const int64_t* words, int64_t count, const Sizes& sizes) {
  Program program(words, count);
  if (sizes.residuals < residuals_needed(program, sizes)) throw InvalidArgument{"the residuals do not fit"};
  if (program.is_backward() && program.forward[kEachStep].empty() != !(sizes.chunk && program.record_width()))
    throw InvalidArgument{"a backward program needs forward code for chunks, and only for them"};
  return program;
}

void unroll(const Kernel& kernel, const Program& program, const Sizes& sizes, const Buffers& buffers,
            ffi::ThreadPool& xla_pool) {
  const int64_t groups = buffers.all[0].dimensions()[0], workspace = kernel.workspace(program, sizes);
  std::vector<Problem> problems;
  for (int64_t group = 0; group < groups; ++group)
    problems.push_back(checked_problem({buffers, groups, group}, program, sizes, workspace));
  const FlushSubnormals flush;
  const int64_t threads = std::min(available(xla_pool), kernel.threads(program, sizes, groups));
  // A stream's step takes less time than waking a thread does. So its workers stay a while for the next.
  static ThreadPool& streaming = *new ThreadPool(available(xla_pool));
  static std::mutex in_use;
  if (std::unique_lock lock(in_use, std::defer_lock);
      program.is_streaming() && threads > 1 && lock.try_lock()) {
    streaming.start_workers(xla_pool, threads, std::chrono::microseconds(100));
    return run_groups(problems, kernel.unroll, streaming);
  }
  ThreadPool pool(xla_pool, program.is_streaming() ? 1 : threads);
  run_groups(problems, kernel.unroll, pool);
}

void softmax(const Kernel& kernel, const SoftmaxSizes& s, BufferReader buffers, ffi::ThreadPool& xla_pool) {
  SoftmaxProblem p{};
  static_cast<SoftmaxSizes&>(p) = s;
  p.states = buffers.floats("states", {s.tokens, s.features});
  p.table = buffers.floats("table", {s.words, s.features});
  p.bias = buffers.floats("bias", {s.words});
  p.targets = buffers.next<int32_t>("targets", ffi::S32, {s.tokens});
  if (s.gradients) p.weights = buffers.floats("weights", {s.tokens});
  buffers.finish_operands();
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
  ThreadPool pool(xla_pool,
                  std::min(available(xla_pool), threads_worth_waking(1.0 * s.tokens * s.words * s.features)));
  kernel.softmax(p, pool);
}

AttentionProblem checked_row(BufferReader buffers, const AttentionSizes& s) {
  const auto queries = [&](const char* name) { return buffers.floats(name, {s.steps * s.heads * s.size}); };
  const auto keys = [&](const char* name) {
    return buffers.floats(name, {(s.window + s.steps) * s.heads * s.size});
  };
  AttentionProblem p{};
  p.q = queries("q"), p.k = keys("k"), p.v = keys("v");
  p.reach = buffers.next<int32_t>("reach", ffi::S32, {s.steps});
  if (s.gradients) p.y = queries("the outputs' gradient");
  buffers.finish_operands();
  if (s.gradients) p.d_q = queries("d_q"), p.d_k = keys("d_k"), p.d_v = keys("d_v");
  if (!s.gradients) p.y = queries("the outputs");
  buffers.finish();
  if (std::any_of(p.reach, p.reach + s.steps, [&](int32_t reach) { return reach < 0 || reach >= s.window; }))
    throw InvalidArgument{"a query reaches outside its window; is a cache's position negative?"};
  return p;
}

ChunkwiseProblem checked_row(BufferReader buffers, const ChunkwiseSizes& s) {
  const auto state = [&](const char* name) {
    return buffers.floats(name, {s.heads * s.key_size * s.value_size});
  };
  const auto steps = [&](const char* name, int64_t size) {
    return buffers.floats(name, {s.steps * s.heads * size});
  };
  ChunkwiseProblem p{};
  const auto read_inputs = [&](auto& carry, auto& q, auto& k, auto& v, auto& log_decay, auto& beta,
                               auto& initial) {
    carry = state("carry"), q = steps("q", s.key_size), k = steps("k", s.key_size),
    v = steps("v", s.value_size);
    log_decay = steps("log_decay", 1);
    if (s.delta) beta = steps("beta", 1);
    if (s.has_resets) initial = state("the initial carry");
  };
  read_inputs(p.carry, p.q, p.k, p.v, p.log_decay, p.beta, p.initial);
  if (s.has_mask) p.mask = buffers.next<bool>("mask", ffi::PRED, {s.steps});
  if (s.has_resets) p.resets = buffers.next<bool>("resets", ffi::PRED, {s.steps});
  if (!s.gradients) buffers.finish_operands();
  p.final = state("the final carry"), p.y = steps("the outputs", s.value_size);
  if (s.gradients) {
    buffers.finish_operands();
    read_inputs(p.d_carry, p.d_q, p.d_k, p.d_v, p.d_log_decay, p.d_beta, p.d_initial);
  }
  buffers.finish();
  return p;
}

// For a step of a head, roughly.
int64_t multiplications(const AttentionSizes& s) { return 2 * std::max<int64_t>(s.window, 64) * s.size; }
int64_t multiplications(const ChunkwiseSizes& s) { return 4 * (s.key_size + 32) * (s.value_size + 32); }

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
                  ffi::Span<const int64_t> words, ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  return checked<Sizes>(instructions, numbers, [&](const Kernel& kernel, const Sizes& sizes) {
    const Program program = checked_program(words.begin(), words.size(), sizes);
    unroll(kernel, program, sizes, all_buffers(arguments, results), xla_pool);
  });
}

ffi::Error handle_softmax(ffi::ThreadPool xla_pool, std::string_view instructions,
                          ffi::Span<const int64_t> numbers, ffi::RemainingArgs arguments,
                          ffi::RemainingRets results) {
  return checked<SoftmaxSizes>(instructions, numbers, [&](const Kernel& kernel, const SoftmaxSizes& sizes) {
    softmax(kernel, sizes, {all_buffers(arguments, results), 1, 0}, xla_pool);
  });
}

// Each row is a group.
template <class HeadSizes, auto kRun>
ffi::Error handle_heads(ffi::ThreadPool xla_pool, std::string_view instructions,
                        ffi::Span<const int64_t> numbers, ffi::RemainingArgs arguments,
                        ffi::RemainingRets results) {
  return checked<HeadSizes>(instructions, numbers, [&](const Kernel& kernel, const HeadSizes& s) {
    const Buffers buffers = all_buffers(arguments, results);
    const int64_t groups = buffers.all[0].dimensions()[0], tasks = groups * s.heads;
    std::vector<decltype(checked_row({buffers, 1, 0}, s))> rows;
    for (int64_t group = 0; group < groups; ++group) rows.push_back(checked_row({buffers, groups, group}, s));
    const FlushSubnormals flush;
    const int64_t useful = threads_worth_waking(1.0 * tasks * s.steps * multiplications(s));
    ThreadPool pool(xla_pool, std::clamp<int64_t>(tasks, 1, std::min(available(xla_pool), useful)));
    (kernel.*kRun)(rows, s, pool);
  });
}

constexpr auto handle_attention = handle_heads<AttentionSizes, &Kernel::attend>;
constexpr auto handle_chunkwise = handle_heads<ChunkwiseSizes, &Kernel::chunkwise>;

auto binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<std::string_view>("instructions")
      .Attr<ffi::Span<const int64_t>>("sizes");
}

}  // namespace
}  // namespace seqjax

#define SEQJAX_TEXT(token) SEQJAX_QUOTE(token)
#define SEQJAX_QUOTE(token) #token

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    seqjax_unroll, seqjax::handle,
    seqjax::binding().Attr<xla::ffi::Span<const int64_t>>("program").RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(seqjax_softmax, seqjax::handle_softmax,
                              seqjax::binding().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(seqjax_attention, seqjax::handle_attention,
                              seqjax::binding().RemainingArgs().RemainingRets());
XLA_FFI_DEFINE_HANDLER_SYMBOL(seqjax_chunkwise, seqjax::handle_chunkwise,
                              seqjax::binding().RemainingArgs().RemainingRets());

extern "C" const char* seqjax_sources_sha256() { return SEQJAX_TEXT(SEQJAX_SOURCES_SHA256); }

extern "C" const char* seqjax_jaxlib_version() { return SEQJAX_TEXT(SEQJAX_JAXLIB_VERSION); }

extern "C" bool seqjax_can_run(const char* instructions) { return seqjax::find_kernel(instructions); }

extern "C" int64_t seqjax_panel_width(const char* instructions) {
  const seqjax::Kernel* kernel = seqjax::find_kernel(instructions);
  return kernel ? kernel->panel_width : 0;
}

extern "C" const char* seqjax_operations() {
#define SEQJAX_NAME(name, operands, value) #name " "
  return SEQJAX_OPERATIONS(SEQJAX_NAME);
}

// In floats. If the call would be refused, it is 0, and the reason is in `error`.
extern "C" int64_t seqjax_workspace(const char* instructions, const seqjax::Sizes* sizes,
                                    const int64_t* words, int64_t count, char* error, int64_t error_size) {
  using namespace seqjax;
  int64_t floats = 0;
  const xla::ffi::Span<const int64_t> numbers(&sizes->outer, sizeof(Sizes) / sizeof(int64_t));
  const ffi::Error result = checked<Sizes>(instructions, numbers, [&](const Kernel& kernel, const Sizes& s) {
    floats = kernel.workspace(checked_program(words, count, s), s);
  });
  std::snprintf(error, error_size, "%s", result.message().c_str());
  return floats;
}

// In floats, or 0 if the call would be refused.
extern "C" int64_t seqjax_softmax_workspace(const char* instructions, const seqjax::SoftmaxSizes* sizes) {
  const seqjax::Kernel* kernel = seqjax::find_kernel(instructions);
  return kernel && seqjax::is_valid(*sizes) ? kernel->softmax_workspace(*sizes) : 0;
}

#pragma GCC visibility pop
