// The chunkwise form of a matrix state with one decay a head, and its gradients, for one head of one row.
//
// With e the decay since a chunk began and D[t, s] that from step s to step t, what the queries read is
//
//   Y = e (Q S) + (D * Q Kᵀ) U,  and the next chunk's state is  e[last] S + Kᵀ (D[last] U).
//
// U is V, or by the delta rule β (V - what the keys read). So keys are then further queries, which see only
// earlier steps. A chunk holds real steps of one sequence. The backward pass computes the states again.

class Chunkwise {
 public:
  Chunkwise(const ChunkwiseSizes& s, Workspace& w)
      : s_(s),
        k_(s.key_size),
        v_(s.value_size),
        times_(reinterpret_cast<int64_t*>(w.floats(2 * s.steps))),
        states_(w.matrix((s.gradients * s.steps / kSteps + 1) * k_, v_)),
        d_state_(w.matrix(k_, v_)),
        transposed_(w.matrix(std::max(k_, v_), std::max(k_, kSteps))),
        decays_(w.matrix(kSteps, kSteps)) {
    for (Matrix* each : {&queries_, &d_queries_}) *each = w.matrix(2 * kSteps, k_);
    d_keys_ = w.matrix(kSteps, k_);
    for (Matrix* each : {&reads_, &d_reads_}) *each = w.matrix(2 * kSteps, v_);
    for (Matrix* each : {&scores_, &d_scores_}) *each = w.matrix(2 * kSteps, kSteps);
    for (Matrix* each : {&updates_, &d_updates_}) *each = w.matrix(kSteps, v_);
  }

  void run(const ChunkwiseProblem& p, int64_t head) {
    p_ = &p, head_ = head;
    if (s_.gradients && p.initial) zero(own(p.d_initial), k_ * v_);
    // Sequences are independent. Each but the first starts from the initial carry, and only the last has an
    // end.
    int64_t count = 0;
    bool is_first = true;
    const auto end_sequence = [&](bool is_last) {
      const float* start = is_first ? p.carry : p.initial;
      if (s_.gradients) backward(count, start, is_last, is_first);
      if (!s_.gradients && (count || is_last)) forward(count, start, is_last);
      count = 0, is_first = false;
    };
    for (int64_t step = 0; step < s_.steps; ++step) {
      const int64_t t = s_.reverse ? s_.steps - 1 - step : step;
      if (p.resets && p.resets[t] && !s_.reverse) end_sequence(false);
      !p.mask || p.mask[t] ? void(times_[count++] = t) : clear(t);
      if (p.resets && p.resets[t] && s_.reverse) end_sequence(false);
    }
    end_sequence(true);
  }

 private:
  static constexpr int64_t kSteps = 32;

  template <class Float>
  Float* own(Float* states) const {
    return states + head_ * k_ * v_;
  }

  // This head's part of an array at time t.
  template <class Float>
  Float* at(Float* array, int64_t t, int64_t size) const {
    return array + (t * s_.heads + head_) * size;
  }

  void read(Matrix to, const float* states) const {
    for (int64_t i = 0; i < k_; ++i) copy(to[i], own(states) + i * v_, v_);
  }

  static SEQJAX_INLINE void scale(float* to, float factor, const float* from, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + i) * factor);
  }

  static SEQJAX_INLINE float dot(const float* a, const float* b, int64_t count) {
    Vector sum = {};
    for (int64_t i = 0; i < count; i += kLanes)
      sum += lane_numbers() < int32_t(count - i) ? load(a + i) * load(b + i) : Vector{};
    return fold<Function_add>(sum)[0];
  }

  // The transpose, which lasts until the next is made.
  Matrix transposed(Matrix matrix, int64_t rows, int64_t columns) const {
    transpose(transposed_.data, transposed_.stride, rows, columns, [&](int64_t i) { return matrix[i]; });
    return transposed_;
  }

  void clear(int64_t t) const {
    if (!s_.gradients) return zero(at(p_->y, t, v_), v_);
    zero(at(p_->d_q, t, k_), k_), zero(at(p_->d_k, t, k_), k_), zero(at(p_->d_v, t, v_), v_);
    *at(p_->d_log_decay, t, 1) = 0;
    if (s_.delta) *at(p_->d_beta, t, 1) = 0;
  }

  // Loads `n_` steps. Rows of queries come first, and then rows of keys.
  void load_chunk(int64_t first, int64_t count) {
    steps_ = times_ + first, n_ = std::min(kSteps, count - first);
    for (int64_t t = 0; t < n_; ++t) {
      copy(queries_[t], at(p_->q, steps_[t], k_), k_),
          copy(queries_[kSteps + t], at(p_->k, steps_[t], k_), k_);
      copy(updates_[t], at(p_->v, steps_[t], v_), v_);
      betas_[t] = s_.delta ? *at(p_->beta, steps_[t], 1) : 1;
      // Products lose nothing after a strong decay, as differences of logarithms would.
      const float decay = exp(splat(*at(p_->log_decay, steps_[t], 1)))[0];
      from_start_[t] = t ? from_start_[t - 1] * decay : decay;
      for (int32_t s = 0; s < kSteps; s += kLanes) {
        const Integers before = lane_numbers() + s - int32_t(t);
        store(decays_[t] + s, before < 0 ? load(decays_[t ? t - 1 : 0] + s) * decay : truth(before == 0));
      }
    }
  }

  // Fills `scores_` for the queries, for the keys or for both.
  void score(bool queries, bool keys) const {
    if (!queries && !keys) return;
    const Matrix columns = transposed(queries_.from(kSteps), n_, k_);
    for (int64_t first = queries ? 0 : kSteps; first <= keys * kSteps; first += kSteps) {
      SmallGemm{scores_.from(first), queries_.from(first), columns, k_, false, false}(n_, n_);
      apply_decays(scores_, first);
    }
  }

  void apply_decays(Matrix scores, int64_t first) const {
    for (int32_t t = 0; t < n_; ++t) {
      for (int32_t s = 0; s < kSteps; s += kLanes) {
        const Vector product = load(scores[first + t] + s) * load(decays_[t] + s);
        store(scores[first + t] + s, lane_numbers() + s < t + !first ? product : Vector{});
      }
    }
  }

  void read_state(Matrix state, int64_t first) const {
    SmallGemm{reads_.from(first), queries_.from(first), state, k_, false, false}(n_, v_);
    for (int64_t t = 0; t < n_; ++t) scale(reads_[first + t], from_start_[t], reads_[first + t], v_);
  }

  // Turns the values into U by forward substitution. The keys' rows of `reads_` keep U / β.
  void apply_delta_rule(Matrix state) const {
    read_state(state, kSteps);
    for (int64_t t = 0; t < n_; ++t) {
      SmallGemm{reads_.from(kSteps + t), scores_.from(kSteps + t), updates_, t, true, false}(1, v_);
      float* error = reads_[kSteps + t];
      for (int64_t i = 0; i < v_; i += kLanes) store(error + i, load(updates_[t] + i) - load(error + i));
      scale(updates_[t], betas_[t], error, v_);
    }
  }

  void advance(Matrix state, Matrix next) const {
    for (int64_t t = 0; t < n_; ++t) scale(d_updates_[t], decays_[n_ - 1][t], updates_[t], v_);
    for (int64_t i = 0; i < k_; ++i) scale(next[i], from_start_[n_ - 1], state[i], v_);
    SmallGemm{next, queries_.from(kSteps), d_updates_, n_, true, true}(k_, v_);
  }

  void forward(int64_t count, const float* start, bool is_last) {
    read(states_, start);
    for (int64_t first = 0; first < count; first += n_) {
      load_chunk(first, count);
      score(true, s_.delta);
      if (s_.delta) apply_delta_rule(states_);
      // A weight of 0 times NaN is NaN. So a chunk ends before an update that is not finite.
      for (int64_t t = 1; t < n_; ++t) {
        if (!std::isfinite(dot(updates_[t], updates_[t], v_))) n_ = t;
      }
      read_state(states_, 0);
      SmallGemm{reads_, scores_, updates_, n_, true, false}(n_, v_);
      for (int64_t t = 0; t < n_; ++t) copy(at(p_->y, steps_[t], v_), reads_[t], v_);
      advance(states_, states_);
    }
    for (int64_t i = 0; is_last && i < k_; ++i) copy(own(p_->final) + i * v_, states_[i], v_);
  }

  void backward(int64_t count, const float* start, bool is_last, bool is_first) {
    const auto state = [&](int64_t first) { return states_.from(first / kSteps * k_); };
    read(states_, start);
    for (int64_t first = 0; first + kSteps < count; first += kSteps) {
      load_chunk(first, count);
      score(false, s_.delta);
      if (s_.delta) apply_delta_rule(state(first));
      advance(state(first), state(first + kSteps));
    }
    is_last ? read(d_state_, p_->final) : zero(d_state_.data, k_ * d_state_.stride);
    for (int64_t first = round_up(count, kSteps) - kSteps; first >= 0; first -= kSteps) {
      load_chunk(first, count);
      score(true, s_.delta);
      if (s_.delta) apply_delta_rule(state(first));
      backward_chunk(state(first));
    }
    for (int64_t i = 0; i < k_; ++i) {
      float* to = own(is_first ? p_->d_carry : p_->d_initial) + i * v_;
      is_first ? copy(to, d_state_[i], v_) : add(to, d_state_[i], v_);
    }
  }

  void backward_chunk(Matrix state) {
    const Matrix keys = queries_.from(kSteps);
    const float* to_end = decays_[n_ - 1];
    // What a step's logarithm of the decay gets: from each e[t] if it is by t, and from D[t, s] if between
    // them.
    float d_from_start[kSteps] = {};
    alignas(64) float d_spans[kSteps] = {};

    for (int64_t t = 0; t < n_; ++t) copy(d_reads_[t], at(p_->y, steps_[t], v_), v_);
    SmallGemm{d_updates_, keys, d_state_, k_, false, false}(n_, v_);
    SmallGemm{d_keys_, updates_, transposed(d_state_, k_, v_), v_, false, false}(n_, k_);
    for (int64_t t = 0; t < n_; ++t) {
      scale(d_updates_[t], to_end[t], d_updates_[t], v_), scale(d_keys_[t], to_end[t], d_keys_[t], k_);
      d_spans[t] = dot(d_keys_[t], keys[t], k_);
    }
    for (int64_t i = 0; i < k_; ++i) {
      scale(d_state_[i], from_start_[n_ - 1], d_state_[i], v_);
      d_from_start[n_ - 1] += dot(d_state_[i], state[i], v_);
    }
    SmallGemm{d_updates_, scores_, d_reads_, n_, true, true}(n_, v_);
    for (int64_t t = n_ - 1; t >= 0; --t) {
      if (s_.delta) {  // Back substitution.
        SmallGemm{d_updates_.from(t),
                  scores_.from(kSteps + t + 1, t),
                  d_reads_.from(kSteps + t + 1),
                  n_ - 1 - t,
                  true,
                  true}(1, v_);
        *at(p_->d_beta, steps_[t], 1) = dot(d_updates_[t], reads_[kSteps + t], v_);
        scale(d_reads_[kSteps + t], -betas_[t], d_updates_[t], v_);
        scale(d_updates_[t], betas_[t], d_updates_[t], v_);
      }
      copy(at(p_->d_v, steps_[t], v_), d_updates_[t], v_);
    }

    const int64_t last = s_.delta * kSteps;
    transposed(updates_, n_, v_);
    for (int64_t first = 0; first <= last; first += kSteps)
      SmallGemm{d_scores_.from(first), d_reads_.from(first), transposed_, v_, false, false}(n_, n_);
    transposed(state, k_, v_);
    for (int64_t first = 0; first <= last; first += kSteps) {
      const Matrix d_reads = d_reads_.from(first), queries = queries_.from(first);
      for (int64_t t = 0; t < n_; ++t) scale(d_reads[t], from_start_[t], d_reads[t], v_);
      SmallGemm{d_state_, queries, d_reads, n_, true, true}(k_, v_);
      SmallGemm{d_queries_.from(first), d_reads, transposed_, v_, false, false}(n_, k_);
      for (int64_t t = 0; t < n_; ++t) d_from_start[t] += dot(d_queries_[first + t], queries[t], k_);
    }
    float later = 0;
    for (int64_t t = n_ - 1; t >= 0; --t) {
      Vector sum = {};
      for (int32_t s = 0; s < t; s += kLanes) {
        Vector spans = load(d_spans + s);
        for (int64_t row = t; row <= last + t; row += kSteps)
          spans += load(d_scores_[row] + s) * load(scores_[row] + s);
        store(d_spans + s, spans);
        sum += lane_numbers() + s < int32_t(t) ? spans : Vector{};
      }
      *at(p_->d_log_decay, steps_[t], 1) = fold<Function_add>(sum)[0] + (later += d_from_start[t]);
    }
    for (int64_t first = 0; first <= last; first += kSteps) {
      apply_decays(d_scores_, first);
      SmallGemm{d_queries_.from(first), d_scores_.from(first), keys, n_, true, false}(n_, k_);
      SmallGemm{d_keys_, d_scores_.from(first), queries_.from(first), n_, true, true}(n_, k_);
    }
    for (int64_t t = 0; t < n_; ++t) {
      if (s_.delta) add(d_keys_[t], d_queries_[kSteps + t], k_);
      copy(at(p_->d_q, steps_[t], k_), d_queries_[t], k_), copy(at(p_->d_k, steps_[t], k_), d_keys_[t], k_);
    }
  }

  ChunkwiseSizes s_;
  int64_t k_, v_;
  int64_t* times_;  // of a sequence's real steps, in the order of the scan
  Matrix states_;   // [K, V], going back for each chunk of a sequence
  Matrix d_state_, transposed_;
  Matrix decays_;  // D
  // These have a row for each step as a query, and from `kSteps` on for each as a key.
  Matrix queries_, d_queries_, reads_, d_reads_, scores_, d_scores_;
  Matrix d_keys_, updates_, d_updates_;
  float from_start_[kSteps], betas_[kSteps];
  const ChunkwiseProblem* p_;
  const int64_t* steps_;  // the chunk's times
  int64_t head_, n_;
};
