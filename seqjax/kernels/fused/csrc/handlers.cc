// The entry points: XLA's handlers, which check every buffer before a kernel sees it, and a few C functions.
//
// Every buffer starts with an axis of groups, which are independent problems with weights of their own.
// A buffer that is absent, or a result that is not wanted, has the shape [groups, 0].

#include <new>
#include <string>
#include <string_view>
#include <type_traits>

#include "problem.h"
#include "xla/ffi/api/ffi.h"

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace seqjax {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Shape = std::vector<int64_t>;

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

// XLA's buffers are often fresh memory, and a page fault for every 4 kB can cost more than filling them does.
void ask_for_huge_pages([[maybe_unused]] const Buffer& buffer) {
#if defined(MADV_HUGEPAGE)
  constexpr int64_t kHugePage = 2 << 20;
  const auto start = static_cast<int64_t>(reinterpret_cast<uintptr_t>(buffer.untyped_data()));
  const int64_t begin = round_up(start, kHugePage),
                end = (start + buffer.size_bytes()) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

struct Invalid {
  std::string message;
};

// Hands out a call's buffers in order, each as a pointer to one group's part, if it has the expected type and
// shape.
class Buffers {
 public:
  enum Presence { kRequired, kOptional, kAbsent };

  Buffers(const std::vector<Buffer>& buffers, int64_t groups, int64_t group)
      : buffers_(buffers), groups_(groups), group_(group) {}

  template <class T>
  T* next(const char* name, ffi::DataType type, std::initializer_list<int64_t> shape,
          Presence presence = kRequired) {
    if (index_ == buffers_.size()) throw Invalid{std::string(name) + " is missing"};
    const Buffer& buffer = buffers_[index_++];
    const auto found = buffer.dimensions();
    const bool grouped = found.size() > 0 && found[0] == groups_;
    if (presence != kRequired && grouped && found.size() == 2 && found[1] == 0) return nullptr;
    if (presence == kAbsent) throw Invalid{std::string(name) + " is given; expected it to be empty"};
    if (buffer.element_type() != type) throw Invalid{std::string(name) + " has the wrong element type"};
    if (!grouped || !std::equal(found.begin() + 1, found.end(), shape.begin(), shape.end())) {
      throw Invalid{std::string(name) + " has shape [" + list(found) + "]; expected [" +
                    std::to_string(groups_) + ", " + list(shape) + "]"};
    }
    return static_cast<T*>(buffer.untyped_data()) + group_ * (buffer.element_count() / groups_);
  }

  float* floats(const char* name, std::initializer_list<int64_t> shape, Presence presence = kRequired) {
    return next<float>(name, ffi::F32, shape, presence);
  }

  void finish() const {
    if (index_ != buffers_.size()) throw Invalid{"there are too many buffers"};
  }

 private:
  template <class Numbers>
  static std::string list(const Numbers& numbers) {
    std::string text;
    for (const int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
    return text;
  }

  const std::vector<Buffer>& buffers_;
  int64_t groups_, group_;
  size_t index_ = 0;
};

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
  // Waking a thread takes about as long as this many multiplications do.
  constexpr double kWorthAThread = 2e6;
  const Problem& p = problems[0];
  const int64_t groups = problems.size();
  const double work = double(groups) * std::max<int64_t>(p.rows() * p.steps, 8) * gates * p.hidden *
                      (p.features + p.hidden + 32);
  const FlushSubnormals flush;
  Team team(pool, std::max(1.0, std::min<double>(pool.num_threads(), work / kWorthAThread)));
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

ffi::Error handle(ffi::ThreadPool pool, std::string_view instructions, ffi::Span<const int64_t> numbers,
                  bool reverse, bool backward, ffi::RemainingArgs arguments, ffi::RemainingRets results) try {
  const Kernel* kernel = find_kernel(instructions);
  if (!kernel) throw Invalid{"this processor cannot run the " + std::string(instructions) + " build"};
  Sizes sizes{};
  if (numbers.size() * sizeof(int64_t) == sizeof(Sizes))
    std::copy(numbers.begin(), numbers.end(), &sizes.cell);
  if (!is_valid(sizes)) throw Invalid{"the sizes are out of range"};

  std::vector<Buffer> buffers;
  for (size_t i = 0; i < arguments.size(); ++i) buffers.push_back(arguments.get<Buffer>(i).value());
  for (size_t i = 0; i < results.size(); ++i) buffers.push_back(*results.get<Buffer>(i).value());
  if (buffers.empty() || buffers[0].dimensions().size() == 0) throw Invalid{"w_input has no axis of groups"};
  const int64_t groups = buffers[0].dimensions()[0];
  const Needs needs = kernel->needs(sizes);
  std::vector<Problem> problems;
  for (int64_t group = 0; group < groups; ++group) {
    problems.push_back(checked_problem({buffers, groups, group}, sizes, needs, reverse, backward));
  }
  std::for_each(buffers.begin() + arguments.size(), buffers.end(), ask_for_huge_pages);
  if (groups) run_groups(problems, backward ? kernel->backward : kernel->forward, needs.gates, pool);
  return ffi::Error::Success();
} catch (const Invalid& error) {
  return ffi::Error::InvalidArgument("seqjax's fused kernel: " + error.message);
} catch (const std::bad_alloc&) {
  return ffi::Error(ffi::ErrorCode::kResourceExhausted, "seqjax's fused kernel is out of memory");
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

extern "C" const char* seqjax_sources_sha256() { return SEQJAX_TEXT(SEQJAX_SOURCES_SHA256); }

extern "C" const char* seqjax_jaxlib_version() { return SEQJAX_TEXT(SEQJAX_JAXLIB_VERSION); }

extern "C" bool seqjax_can_run(const char* instructions) { return seqjax::find_kernel(instructions); }

extern "C" bool seqjax_needs(const char* instructions, const seqjax::Sizes* sizes, seqjax::Needs* needs) {
  const seqjax::Kernel* kernel = seqjax::find_kernel(instructions);
  if (!kernel || !seqjax::is_valid(*sizes)) return false;
  *needs = kernel->needs(*sizes);
  return true;
}

#pragma GCC visibility pop
