// The cross-entropy of a softmax over a large vocabulary, and its gradients.
//
// Tokens are taken a chunk at a time, and the vocabulary is split across threads in blocks. Logits are stored
// as [words, tokens], so that the table needs no packing and sums over words need no horizontal reduction.

class Softmax {
 public:
  Softmax(const SoftmaxSizes& s, Workspace& workspace)
      : s_(s),
        blocks_(ceil_div(s.words, kVocabBlock)),
        chunk_(chunk_size(s)),
        width_(round_up(chunk_, kPanelWidth)),
        packed_states_transposed_(workspace.floats(s.features * width_)),
        packed_states_(workspace.floats(chunk_ * round_up(s.features, kPanelWidth))),
        exponentials_(workspace.floats((s.gradients ? blocks_ : kMaxPartitions) * kVocabBlock * width_)),
        block_maxima_(workspace.matrix(blocks_, width_)),
        block_sums_(workspace.matrix(blocks_, width_)),
        target_logits_(workspace.floats(width_)),
        max_logits_(workspace.floats(width_)),
        scale_(workspace.floats(width_)) {
    for (int64_t part = 0; s.gradients && part < kMaxPartitions; ++part) {
      scratch_[part] = {workspace.matrix(kVocabBlock, width_), workspace.matrix(s.features, kVocabBlock)};
      d_states_[part] = workspace.matrix(s.features, width_);
    }
  }

  void run(const SoftmaxProblem& p, ThreadPool& pool) {
    const int64_t partitions = std::min(kMaxPartitions, blocks_);
    for (int64_t first = 0; first < s_.tokens; first += chunk_) {
      const Range tokens{first, std::min(s_.tokens, first + chunk_)};
      pool.parallel_for(tokens.size(), kPanelWidth, pool.size(),
                        [&](Range range) { pack_states(p, tokens, range); });
      parallel_for_dynamic(pool, blocks_,
                           [&](int64_t thread, int64_t block) { forward_block(p, tokens, thread, block); });
      normalize(p, tokens);
      if (!s_.gradients) continue;
      parallel_for_dynamic(pool, partitions, [&](int64_t thread, int64_t part) {
        const Range blocks = Range{0, blocks_}.part(part, partitions);
        for (int64_t block = blocks.begin; block < blocks.end; ++block)
          backward_block(p, tokens, scratch_[thread], block, d_states_[part], block == blocks.begin);
      });
      pool.parallel_for(tokens.size(), kLanes, pool.size(),
                        [&](Range range) { reduce_partitions(p, tokens, range, partitions); });
    }
  }

 private:
  static constexpr int64_t kVocabBlock = 96, kMaxPartitions = 16;

  struct Scratch {
    Matrix d_logits;  // [words of a block, tokens]
    Matrix table;     // [features, words of a block]
  };

  // Calls `body(thread, index)` for each index. A thread takes the next when it is free, since one core may
  // be slower than another. No sum depends on the assignment, or on how many threads there are.
  template <class Body>
  static void parallel_for_dynamic(ThreadPool& pool, int64_t count, const Body& body) {
    const int64_t threads = std::min(pool.size(), kMaxPartitions);
    std::atomic<int64_t> next{0};
    pool.parallel_for(threads, 1, threads, [&](Range range) {
      for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;)
        body(range.begin, index);
    });
  }

  // Each chunk reads the table twice and its gradient once, so chunks are as long as memory allows.
  static int64_t chunk_size(const SoftmaxSizes& s) {
    constexpr int64_t kMaxTokens = 256, kMaxLogits = 1 << 24;
    const int64_t max_size =
        std::clamp(kMaxLogits / s.words / kPanelWidth * kPanelWidth, kPanelWidth, kMaxTokens);
    return round_up(ceil_div(s.tokens, ceil_div(s.tokens, max_size)), kLanes);
  }

  static SEQJAX_INLINE Vector maximum(Vector a, Vector b) { return a > b ? a : b; }

  static SEQJAX_INLINE Vector exp_nonpositive(Vector x) {
    const Exponential e = exponential(clamp(x, -87.0f, 0.0f));
    return e.scale * e.expm1 + e.scale;
  }

  Range words(int64_t block) const {
    return {block * kVocabBlock, std::min(s_.words, (block + 1) * kVocabBlock)};
  }

  // Without gradients nothing is read twice, and each thread reuses one block's buffer.
  float* panels(int64_t index) const { return exponentials_ + index * kVocabBlock * width_; }

  void pack_states(const SoftmaxProblem& p, Range tokens, Range range) {
    const auto state = [&](int64_t token) { return p.states + (tokens.begin + token) * s_.features; };
    for (int64_t first = range.begin; first < range.end; first += kPanelWidth) {
      const int64_t valid = std::min(kPanelWidth, range.end - first);
      float* panel = packed_states_transposed_ + first * s_.features;
      if (valid < kPanelWidth) zero(panel, s_.features * kPanelWidth);
      transpose(panel, kPanelWidth, valid, s_.features, [&](int64_t j) { return state(first + j); });
    }
    for (int64_t feature = 0; s_.gradients && feature < s_.features; feature += kPanelWidth) {
      const int64_t valid = std::min(kPanelWidth, s_.features - feature);
      for (int64_t token = range.begin; token < range.end; ++token) {
        float* row = packed_states_ + feature * chunk_ + token * kPanelWidth;
        copy(row, state(token) + feature, valid);
        zero(row + valid, kPanelWidth - valid);
      }
    }
  }

  // Stores exp(logit - the block's maximum), and for each token that maximum and the sum.
  void forward_block(const SoftmaxProblem& p, Range tokens, int64_t thread, int64_t block) {
    const Range vocab = words(block);
    const Matrix table{const_cast<float*>(p.table) + vocab.begin * s_.features, s_.features};
    const float* bias = p.bias + vocab.begin;
    for (int64_t first = 0; first < tokens.size(); first += kPanelWidth) {
      const int64_t valid = std::min(kPanelWidth, tokens.size() - first), padded = round_up(valid, kLanes);
      const Matrix logits{panels(s_.gradients ? block : thread) + first * kVocabBlock, kPanelWidth};
      const Panels states = Panels{packed_states_transposed_, s_.features * kPanelWidth}.from(0, first);
      gemm({table, states, logits, {}}, vocab.size(), padded, s_.features);
      for (int64_t j = 0; j < valid; ++j) {
        const int64_t word = p.targets[tokens.begin + first + j] - vocab.begin;
        if (word >= 0 && word < vocab.size()) target_logits_[first + j] = logits[word][j] + bias[word];
      }
      for (int64_t j = 0; j < padded; j += kLanes) {
        // Not minus infinity: a block of words that the bias masks would then give NaN.
        Vector max = splat(-3e38f), sum = {};
        for (int64_t word = 0; word < vocab.size(); ++word)
          max = maximum(load(logits[word] + j) + bias[word], max);
        for (int64_t word = 0; word < vocab.size(); ++word) {
          const Vector value = exp_nonpositive(load(logits[word] + j) + bias[word] - max);
          store(logits[word] + j, value);
          sum += value;
        }
        store(block_maxima_[block] + first + j, max);
        store(block_sums_[block] + first + j, sum);
      }
    }
  }

  void normalize(const SoftmaxProblem& p, Range tokens) {
    for (int64_t j = 0; j < tokens.size(); j += kLanes) {
      Vector max = load(block_maxima_[0] + j), sum = {};
      for (int64_t block = 1; block < blocks_; ++block) max = maximum(load(block_maxima_[block] + j), max);
      for (int64_t block = 0; block < blocks_; ++block)
        sum += load(block_sums_[block] + j) * exp_nonpositive(load(block_maxima_[block] + j) - max);
      store(max_logits_ + j, max);
      store(scale_ + j, sum);
    }
    for (int64_t j = 0; j < tokens.size(); ++j) {
      p.losses[tokens.begin + j] = max_logits_[j] - target_logits_[j] + __builtin_logf(scale_[j]);
      if (s_.gradients) scale_[j] = p.weights[tokens.begin + j] / scale_[j];
    }
    zero(scale_ + tokens.size(), round_up(tokens.size(), kLanes) - tokens.size());
  }

  void backward_block(const SoftmaxProblem& p, Range tokens, const Scratch& scratch, int64_t block,
                      Matrix d_states, bool overwrite) {
    const Range vocab = words(block);
    const int64_t padded = round_up(tokens.size(), kLanes);
    const bool first_chunk = tokens.begin == 0;
    // The logits' gradient is the right operand of one GEMM and the left operand of another.
    const auto in_panels = [&](int64_t word, int64_t j) {
      return panels(block) + j / kPanelWidth * kPanelWidth * kVocabBlock + word * kPanelWidth +
             j % kPanelWidth;
    };
    for (int64_t first = 0; first < padded; first += kPanelWidth) {
      const int64_t vectors = std::min(kPanelWidth, padded - first) / kLanes;
      Vector factors[kTileVectors];
      for (int64_t i = 0, j = first; i < vectors; ++i, j += kLanes)
        factors[i] =
            load(scale_ + j) * exp_nonpositive(load(block_maxima_[block] + j) - load(max_logits_ + j));
      for (int64_t word = 0; word < vocab.size(); ++word) {
        float *row = in_panels(word, first), *row_copy = scratch.d_logits[word] + first;
        for (int64_t i = 0; i < vectors; ++i) {
          const Vector value = load(row + i * kLanes) * factors[i];
          store(row + i * kLanes, value);
          store(row_copy + i * kLanes, value);
        }
      }
    }
    for (int64_t j = 0; j < tokens.size(); ++j) {
      const int64_t word = p.targets[tokens.begin + j] - vocab.begin;
      if (word >= 0 && word < vocab.size())
        *in_panels(word, j) = scratch.d_logits[word][j] -= p.weights[tokens.begin + j];
    }
    for (int64_t word = 0; word < vocab.size(); ++word) {
      Vector sum = {};
      for (int64_t j = 0; j < padded; j += kLanes) sum += load(scratch.d_logits[word] + j);
      float total = first_chunk ? 0 : p.d_bias[vocab.begin + word];
      for (int64_t lane = 0; lane < kLanes; ++lane) total += sum[lane];
      p.d_bias[vocab.begin + word] = total;
      for (int64_t j = 0; s_.rounded && j < padded; j += kLanes) {
        const Vector value = round_to_bfloat16(load(scratch.d_logits[word] + j));
        store(scratch.d_logits[word] + j, value);
        store(in_panels(word, j), value);
      }
    }

    transpose(scratch.table.data, scratch.table.stride, vocab.size(), s_.features,
              [&](int64_t word) { return p.table + (vocab.begin + word) * s_.features; });
    gemm({scratch.table,
          {panels(block), kVocabBlock * kPanelWidth},
          d_states,
          overwrite ? Matrix{} : d_states},
         s_.features, padded, vocab.size());
    const Matrix d_table{p.d_table + vocab.begin * s_.features, s_.features};
    gemm(
        {scratch.d_logits, {packed_states_, chunk_ * kPanelWidth}, d_table, first_chunk ? Matrix{} : d_table},
        vocab.size(), s_.features, tokens.size());
  }

  void reduce_partitions(const SoftmaxProblem& p, Range tokens, Range range, int64_t partitions) {
    const Matrix total = d_states_[0].from(0, range.begin);
    for (int64_t part = 1; part < partitions; ++part) {
      for (int64_t feature = 0; feature < s_.features; ++feature)
        add(total[feature], d_states_[part][feature] + range.begin, range.size());
    }
    transpose(p.d_states + (tokens.begin + range.begin) * s_.features, s_.features, s_.features, range.size(),
              [&](int64_t feature) { return total[feature]; });
  }

  SoftmaxSizes s_;
  int64_t blocks_, chunk_, width_;
  float *packed_states_transposed_, *packed_states_, *exponentials_;
  Matrix block_maxima_, block_sums_;
  float *target_logits_, *max_logits_, *scale_;
  Scratch scratch_[kMaxPartitions] = {};  // per thread
  Matrix d_states_[kMaxPartitions] = {};  // [features, tokens], partial sums, one per vocabulary partition
};
