// Attention over a band of earlier steps, and its gradients, for one head of one row.
//
// Queries are taken a panel at a time. Scores are stored as [keys, queries], so that keys and values need no
// packing and the softmax needs no horizontal reduction. The backward pass computes the scores again.

class Attention {
 public:
  Attention(const AttentionSizes& s, Workspace& workspace)
      : s_(s),
        stride_(s.heads * s.size),
        keys_(workspace.matrix(s.window + s.steps, s.size)),
        values_(workspace.matrix(s.window + s.steps, s.size)),
        d_keys_(workspace.matrix(s.gradients * (s.window + s.steps), s.size)),
        d_values_(workspace.matrix(s.gradients * (s.window + s.steps), s.size)),
        weights_{workspace.floats((s.window + kPanelWidth) * kPanelWidth), kPanelWidth},
        d_scores_{workspace.floats(s.gradients * (s.window + kPanelWidth) * kPanelWidth), kPanelWidth},
        panel_{workspace.floats(s.size * kPanelWidth), kPanelWidth},
        packed_(workspace.floats(round_up(s.size, kPanelWidth) * kPanelWidth)) {}

  void run(const AttentionProblem& p, int64_t head) {
    const int64_t column = head * s_.size, end = s_.window + s_.steps;
    int64_t oldest = s_.window;
    for (int64_t t = 0; t < s_.steps; ++t) oldest = std::min(oldest, s_.window + t - p.reach[t]);
    for (int64_t key = oldest; key < end; ++key) {
      copy(keys_[key], p.k + key * stride_ + column, s_.size);
      copy(values_[key], p.v + key * stride_ + column, s_.size);
    }
    for (const Matrix sums : {d_keys_, d_values_})
      zero(sums[oldest], s_.gradients * (end - oldest) * sums.stride);
    for (Range queries{0, 0}; (queries.begin = queries.end) < s_.steps;) {
      // A weight of 0 times NaN is NaN. So a block ends before another sequence, or a value that is not
      // finite.
      for (++queries.end; queries.end < s_.steps && queries.size() < kPanelWidth; ++queries.end) {
        if (!p.reach[queries.end] || !is_finite(values_[s_.window + queries.end])) break;
      }
      const Range keys = softmax(p, queries, column);
      s_.gradients ? backward(p, queries, keys, column) : forward(p, queries, keys, column);
    }
    for (int64_t key = 0; s_.gradients && key < end; ++key) {
      for (const auto& [to, from] : {std::pair{p.d_k, d_keys_}, {p.d_v, d_values_}})
        copy_slice(to + key * stride_ + column, key < oldest ? &kZero : from[key], key >= oldest, s_.size);
    }
  }

 private:
  static constexpr float kZero = 0;

  static int64_t padded(Range queries) { return round_up(queries.size(), kLanes); }

  bool is_finite(const float* row) const {
    Vector sum = {};
    for (int64_t i = 0; i < s_.size; i += kLanes)
      sum += lane_numbers() < int32_t(s_.size - i) ? load(row + i) * 0.0f : Vector{};
    return fold<Function_add>(sum)[0] == 0;
  }

  // result[keys, queries] = matrix[keys] times the transpose of these rows of an array.
  void times_rows(Matrix result, Matrix matrix, Range keys, const float* array, Range queries) {
    if (queries.size() % kLanes) zero(panel_.data, s_.size * kPanelWidth);
    transpose(panel_.data, kPanelWidth, queries.size(), s_.size,
              [&](int64_t j) { return array + (queries.begin + j) * stride_; });
    gemm({matrix.from(keys.begin), {panel_.data, 0}, result, {}}, keys.size(), padded(queries), s_.size);
  }

  // These rows of an array = the transpose of factors[keys, queries], times matrix[keys].
  void mix_into_rows(float* array, Range queries, Matrix factors, Matrix matrix, Range keys) {
    gemm({{matrix[keys.begin], 1}, {factors.data, 0}, panel_, {}, matrix.stride}, s_.size, padded(queries),
         keys.size());
    transpose(array + queries.begin * stride_, stride_, s_.size, queries.size(),
              [&](int64_t feature) { return panel_[feature]; });
  }

  // sums[keys] += factors[keys, queries] times these rows of an array.
  void accumulate(Matrix sums, Range keys, Matrix factors, const float* array, Range queries) {
    for (int64_t first = 0; first < s_.size; first += kPanelWidth) {
      const int64_t valid = std::min(kPanelWidth, s_.size - first);
      for (int64_t j = 0; j < queries.size(); ++j) {
        float* row = packed_ + (first + j) * kPanelWidth;
        copy(row, array + (queries.begin + j) * stride_ + first, valid);
        zero(row + valid, kPanelWidth - valid);
      }
    }
    gemm({factors, {packed_, kPanelWidth * kPanelWidth}, sums.from(keys.begin), sums.from(keys.begin)},
         keys.size(), round_up(s_.size, kLanes), queries.size());
  }

  // Fills `weights_`, for the keys that it returns.
  Range softmax(const AttentionProblem& p, Range queries, int64_t column) {
    Range keys{s_.window + queries.begin, s_.window + queries.end};
    for (int64_t t = queries.begin; t < queries.end; ++t)
      keys.begin = std::min(keys.begin, s_.window + t - p.reach[t]);
    times_rows(weights_, keys_, keys, p.q + column, queries);
    for (int64_t j = 0; j < queries.size(); j += kLanes) {
      Integers first, last;
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const int64_t t = std::min(queries.begin + j + lane, queries.end - 1);
        last[lane] = s_.window + t - keys.begin;
        first[lane] = last[lane] - p.reach[t];
      }
      Vector max = splat(-kInfinity), sum = {};
      for (int32_t key = 0; key < keys.size(); ++key) {
        const Vector score =
            first <= key && key <= last ? load(weights_[key] + j) * scale_ : splat(-kInfinity);
        store(weights_[key] + j, score);
        max = score > max ? score : max;
      }
      for (int64_t key = 0; key < keys.size(); ++key) {
        const Vector x = load(weights_[key] + j) - max;
        const Exponential e = exponential(x);
        const Vector weight = x < -87.0f ? Vector{} : e.scale * e.expm1 + e.scale;
        store(weights_[key] + j, weight);
        sum += weight;
      }
      const Vector inverse = 1.0f / sum;
      for (int64_t key = 0; key < keys.size(); ++key)
        store(weights_[key] + j, load(weights_[key] + j) * inverse);
    }
    return keys;
  }

  void forward(const AttentionProblem& p, Range queries, Range keys, int64_t column) {
    mix_into_rows(p.y + column, queries, weights_, values_, keys);
  }

  void backward(const AttentionProblem& p, Range queries, Range keys, int64_t column) {
    accumulate(d_values_, keys, weights_, p.y + column, queries);
    times_rows(d_scores_, values_, keys, p.y + column, queries);
    for (int64_t j = 0; j < queries.size(); j += kLanes) {
      Vector mean = {};
      for (int64_t key = 0; key < keys.size(); ++key)
        mean += load(weights_[key] + j) * load(d_scores_[key] + j);
      for (int64_t key = 0; key < keys.size(); ++key)
        store(d_scores_[key] + j, (load(d_scores_[key] + j) - mean) * load(weights_[key] + j) * scale_);
    }
    accumulate(d_keys_, keys, d_scores_, p.q + column, queries);
    mix_into_rows(p.d_q + column, queries, d_scores_, keys_, keys);
  }

  AttentionSizes s_;
  int64_t stride_;
  float scale_ = 1 / std::sqrt(static_cast<float>(s_.size));
  Matrix keys_, values_, d_keys_, d_values_;  // [window + steps, size]
  Matrix weights_, d_scores_;                 // [keys, queries]
  Matrix panel_;                              // [size, queries]
  float* packed_;                             // [queries, size], in panels
};
