// The cross-entropy of a softmax over a large vocabulary, and its gradients.
//
// Tokens are taken a chunk at a time, and the threads share out the vocabulary in blocks. Logits are held
// transposed, a row a word, so that the table is read as it lies and sums over words run down vector lanes.

class Softmax {
 public:
  Softmax(const SoftmaxSizes& s, Workspace& workspace)
      : s_(s),
        blocks_(divide_up(s.words, kBlock)),
        chunk_(chunk_size(s)),
        width_(round_up(chunk_, kPanel)),
        states_by_feature_(workspace.floats(s.features * width_)),
        states_by_token_(workspace.floats(chunk_ * round_up(s.features, kPanel))),
        exponentials_(workspace.floats((s.gradients ? blocks_ : kMostParts) * kBlock * width_)),
        maxima_(workspace.matrix(blocks_, width_)),
        sums_(workspace.matrix(blocks_, width_)),
        chosen_(workspace.floats(width_)),
        largest_(workspace.floats(width_)),
        scale_(workspace.floats(width_)) {
    for (int64_t part = 0; s.gradients && part < kMostParts; ++part) {
      scratch_[part] = {workspace.matrix(kBlock, width_), workspace.matrix(s.features, kBlock)};
      d_states_[part] = workspace.matrix(s.features, width_);
    }
  }

  void run(const SoftmaxProblem& p, Team& team) {
    const int64_t parts = std::min(kMostParts, blocks_);
    for (int64_t first = 0; first < s_.tokens; first += chunk_) {
      const Range tokens{first, std::min(s_.tokens, first + chunk_)};
      team.split(tokens.size(), kPanel, team.size(), [&](Range some) { pack_states(p, tokens, some); });
      share_out(team, blocks_,
                [&](int64_t thread, int64_t block) { exponentiate(p, tokens, thread, block); });
      normalize(p, tokens);
      if (!s_.gradients) continue;
      share_out(team, parts, [&](int64_t thread, int64_t part) {
        const Range blocks = Range{0, blocks_}.part(part, parts);
        for (int64_t block = blocks.begin; block < blocks.end; ++block)
          differentiate(p, tokens, scratch_[thread], block, d_states_[part], block == blocks.begin);
      });
      team.split(tokens.size(), kLanes, team.size(), [&](Range some) { sum_parts(p, tokens, some, parts); });
    }
  }

 private:
  static constexpr int64_t kBlock = 96, kMostParts = 16;

  struct Scratch {
    Matrix d_logits;  // [words of a block, tokens]
    Matrix table;     // [features, words of a block]
  };

  // Calls `work(thread, index)` for each index. A thread takes the next when it is free, since one core may
  // be slower than another. No sum depends on who takes what, or on how many threads there are.
  template <class Work>
  static void share_out(Team& team, int64_t count, const Work& work) {
    const int64_t threads = std::min(team.size(), kMostParts);
    std::atomic<int64_t> next{0};
    team.split(threads, 1, threads, [&](Range one) {
      for (int64_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < count;)
        work(one.begin, index);
    });
  }

  // Each chunk reads the table twice and its gradient once, so chunks are as long as memory allows.
  static int64_t chunk_size(const SoftmaxSizes& s) {
    constexpr int64_t kMostTokens = 256, kMostLogits = 1 << 24;
    const int64_t most = std::clamp(kMostLogits / s.words / kPanel * kPanel, kPanel, kMostTokens);
    return round_up(divide_up(s.tokens, divide_up(s.tokens, most)), kLanes);
  }

  static SEQJAX_INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }

  static SEQJAX_INLINE Vector exp_of_negative(Vector x) {
    const Exponential e = exponential(clamp(x, -87.0f, 0.0f));
    return e.scale * e.excess + e.scale;
  }

  Range words(int64_t block) const { return {block * kBlock, std::min(s_.words, (block + 1) * kBlock)}; }

  // Without gradients nothing is read twice, and each thread reuses one block's room.
  float* panels(int64_t index) const { return exponentials_ + index * kBlock * width_; }

  void pack_states(const SoftmaxProblem& p, Range tokens, Range some) {
    const auto state = [&](int64_t token) { return p.states + (tokens.begin + token) * s_.features; };
    for (int64_t first = some.begin; first < some.end; first += kPanel) {
      const int64_t real = std::min(kPanel, some.end - first);
      float* panel = states_by_feature_ + first * s_.features;
      if (real < kPanel) zero(panel, s_.features * kPanel);
      transpose(panel, kPanel, real, s_.features, [&](int64_t j) { return state(first + j); });
    }
    for (int64_t feature = 0; s_.gradients && feature < s_.features; feature += kPanel) {
      const int64_t real = std::min(kPanel, s_.features - feature);
      for (int64_t token = some.begin; token < some.end; ++token) {
        float* row = states_by_token_ + feature * chunk_ + token * kPanel;
        copy(row, state(token) + feature, real);
        zero(row + real, kPanel - real);
      }
    }
  }

  // Leaves exp(logit - the block's largest logit), and for each token that largest logit and the sum.
  void exponentiate(const SoftmaxProblem& p, Range tokens, int64_t thread, int64_t block) {
    const Range some = words(block);
    const Matrix table{const_cast<float*>(p.table) + some.begin * s_.features, s_.features};
    const float* bias = p.bias + some.begin;
    for (int64_t first = 0; first < tokens.size(); first += kPanel) {
      const int64_t real = std::min(kPanel, tokens.size() - first), padded = round_up(real, kLanes);
      const Matrix logits{panels(s_.gradients ? block : thread) + first * kBlock, kPanel};
      const Panels states = Panels{states_by_feature_, s_.features * kPanel}.from(0, first);
      multiply({table, states, logits, {}}, some.size(), padded, s_.features);
      for (int64_t j = 0; j < real; ++j) {
        const int64_t word = p.targets[tokens.begin + first + j] - some.begin;
        if (word >= 0 && word < some.size()) chosen_[first + j] = logits[word][j] + bias[word];
      }
      for (int64_t j = 0; j < padded; j += kLanes) {
        // Not minus infinity: a block of words that the bias rules out would then give NaN.
        Vector most = splat(-3e38f), sum = {};
        for (int64_t word = 0; word < some.size(); ++word)
          most = larger(load(logits[word] + j) + bias[word], most);
        for (int64_t word = 0; word < some.size(); ++word) {
          const Vector value = exp_of_negative(load(logits[word] + j) + bias[word] - most);
          store(logits[word] + j, value);
          sum += value;
        }
        store(maxima_[block] + first + j, most);
        store(sums_[block] + first + j, sum);
      }
    }
  }

  void normalize(const SoftmaxProblem& p, Range tokens) {
    for (int64_t j = 0; j < tokens.size(); j += kLanes) {
      Vector most = load(maxima_[0] + j), sum = {};
      for (int64_t block = 1; block < blocks_; ++block) most = larger(load(maxima_[block] + j), most);
      for (int64_t block = 0; block < blocks_; ++block)
        sum += load(sums_[block] + j) * exp_of_negative(load(maxima_[block] + j) - most);
      store(largest_ + j, most);
      store(scale_ + j, sum);
    }
    for (int64_t j = 0; j < tokens.size(); ++j) {
      p.losses[tokens.begin + j] = largest_[j] - chosen_[j] + __builtin_logf(scale_[j]);
      if (s_.gradients) scale_[j] = p.weights[tokens.begin + j] / scale_[j];
    }
    zero(scale_ + tokens.size(), round_up(tokens.size(), kLanes) - tokens.size());
  }

  void differentiate(const SoftmaxProblem& p, Range tokens, const Scratch& own, int64_t block,
                     Matrix d_states, bool fresh) {
    const Range some = words(block);
    const int64_t padded = round_up(tokens.size(), kLanes);
    const bool first_chunk = tokens.begin == 0;
    // The logits' gradient is the right side of one product and the left side of another.
    const auto in_panels = [&](int64_t word, int64_t j) {
      return panels(block) + j / kPanel * kPanel * kBlock + word * kPanel + j % kPanel;
    };
    for (int64_t first = 0; first < padded; first += kPanel) {
      const int64_t vectors = std::min(kPanel, padded - first) / kLanes;
      Vector factors[kTileVectors];
      for (int64_t i = 0, j = first; i < vectors; ++i, j += kLanes)
        factors[i] = load(scale_ + j) * exp_of_negative(load(maxima_[block] + j) - load(largest_ + j));
      for (int64_t word = 0; word < some.size(); ++word) {
        float *row = in_panels(word, first), *twin = own.d_logits[word] + first;
        for (int64_t i = 0; i < vectors; ++i) {
          const Vector value = load(row + i * kLanes) * factors[i];
          store(row + i * kLanes, value);
          store(twin + i * kLanes, value);
        }
      }
    }
    for (int64_t j = 0; j < tokens.size(); ++j) {
      const int64_t word = p.targets[tokens.begin + j] - some.begin;
      if (word >= 0 && word < some.size())
        *in_panels(word, j) = own.d_logits[word][j] -= p.weights[tokens.begin + j];
    }
    for (int64_t word = 0; word < some.size(); ++word) {
      Vector sum = {};
      for (int64_t j = 0; j < padded; j += kLanes) sum += load(own.d_logits[word] + j);
      float total = first_chunk ? 0 : p.d_bias[some.begin + word];
      for (int64_t lane = 0; lane < kLanes; ++lane) total += sum[lane];
      p.d_bias[some.begin + word] = total;
    }

    transpose(own.table.data, own.table.stride, some.size(), s_.features,
              [&](int64_t word) { return p.table + (some.begin + word) * s_.features; });
    multiply({own.table, {panels(block), kBlock * kPanel}, d_states, fresh ? Matrix{} : d_states},
             s_.features, padded, some.size());
    const Matrix d_table{p.d_table + some.begin * s_.features, s_.features};
    multiply({own.d_logits, {states_by_token_, chunk_ * kPanel}, d_table, first_chunk ? Matrix{} : d_table},
             some.size(), s_.features, tokens.size());
  }

  void sum_parts(const SoftmaxProblem& p, Range tokens, Range some, int64_t parts) {
    const Matrix total = d_states_[0].from(0, some.begin);
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t feature = 0; feature < s_.features; ++feature)
        add(total[feature], d_states_[part][feature] + some.begin, some.size());
    }
    transpose(p.d_states + (tokens.begin + some.begin) * s_.features, s_.features, s_.features, some.size(),
              [&](int64_t feature) { return total[feature]; });
  }

  SoftmaxSizes s_;
  int64_t blocks_, chunk_, width_;
  float *states_by_feature_, *states_by_token_, *exponentials_;
  Matrix maxima_, sums_;
  float *chosen_, *largest_, *scale_;
  Scratch scratch_[kMostParts] = {};  // one a thread
  Matrix d_states_[kMostParts] = {};  // [features, tokens], each summed over one part of the vocabulary
};
