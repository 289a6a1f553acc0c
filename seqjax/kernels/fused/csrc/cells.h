// Each cell's gate arithmetic and its derivative, on one vector of units. seqjax/cells has the equations.

// The same units in each of a row's parts: its gates, or the arrays of its state.
struct StridedView {
  float* data;
  int64_t stride;

  SEQJAX_INLINE Vector operator[](int part) const { return load(data + part * stride); }
  SEQJAX_INLINE void set(int part, Vector value) const { store(data + part * stride, value); }
  SEQJAX_INLINE StridedView at(int64_t unit) const { return {data + unit, stride}; }
};

template <bool kSaveResiduals>
struct ForwardStep {
  StridedView input, recurrent;  // by gate: b + U x, and W h
  StridedView prev, next;        // the state
  StridedView operand;           // what the second stage multiplies by W in place of h
  StridedView saved;

  SEQJAX_INLINE Vector sum(int gate) const { return input[gate] + recurrent[gate]; }
  SEQJAX_INLINE Vector save(int part, Vector value) const {
    if (kSaveResiduals) saved.set(part, value);
    return value;
  }
};

struct BackwardStep {
  StridedView prev, saved;
  // On entry, the next state's gradient. On exit, the previous state's, without the term through W h.
  StridedView d_state;
  StridedView d_input, d_recurrent;
  StridedView operand, d_operand;
};

struct CellDefaults {
  static constexpr int kStates = 1;
  // A step multiplies by W once for each stage. The second stage has the last gate, and the first has the
  // rest.
  static constexpr int kStages = 1;
  // Whether the last gate's W h gets a bias and a gradient of its own. If not, only d_input is set.
  static constexpr bool kHiddenBias = false;
};

template <bool kRelu>
struct Elman : CellDefaults {
  static constexpr int kGates = 1, kSaved = 1;

  template <int kStage, class Step>
  static SEQJAX_INLINE void forward(const Step& s) {
    const Vector a = s.sum(0);
    s.next.set(0, s.save(0, kRelu ? (a < 0.0f ? Vector{} : a) : tanh(a)));
  }

  template <int kStage>
  static SEQJAX_INLINE void backward(const BackwardStep& s) {
    const Vector h = s.saved[0], d_h = s.d_state[0];
    s.d_input.set(0, kRelu ? (h > 0.0f ? d_h : Vector{}) : d_h * (1.0f - h * h));
    s.d_state.set(0, Vector{});
  }
};

template <bool kResetAfter>
struct Gru : CellDefaults {
  enum { kR, kZ, kG, kHiddenTerm };
  static constexpr int kGates = 3, kSaved = kResetAfter ? 4 : 3, kStages = kResetAfter ? 1 : 2;
  static constexpr bool kHiddenBias = kResetAfter;

  template <int kStage, class Step>
  static SEQJAX_INLINE void forward(const Step& s) {
    const Vector h = s.prev[0];
    if (kStage == 0 && !kResetAfter) return s.operand.set(0, s.save(kR, sigmoid(s.sum(kR))) * h);
    Vector hidden_term = s.recurrent[kG];
    if (kResetAfter) hidden_term = s.save(kR, sigmoid(s.sum(kR))) * s.save(kHiddenTerm, hidden_term);
    const Vector z = s.save(kZ, sigmoid(s.sum(kZ))), g = s.save(kG, tanh(s.input[kG] + hidden_term));
    s.next.set(0, z * h + (1.0f - z) * g);
  }

  template <int kStage>
  static SEQJAX_INLINE void backward(const BackwardStep& s) {
    const Vector h = s.prev[0], r = s.saved[kR], d_h = s.d_state[0];
    if (kStage == 0 && !kResetAfter) {
      s.d_input.set(kR, s.d_operand[0] * h * r * (1.0f - r));
      return s.d_state.set(0, d_h + s.d_operand[0] * r);
    }
    const Vector z = s.saved[kZ], g = s.saved[kG];
    const Vector d_z = d_h * (h - g) * z * (1.0f - z), d_g = d_h * (1.0f - z) * (1.0f - g * g);
    s.d_input.set(kZ, d_z);
    s.d_input.set(kG, d_g);
    s.d_state.set(0, d_h * z);
    if (!kResetAfter) return s.operand.set(0, r * h);
    const Vector d_r = d_g * s.saved[kHiddenTerm] * r * (1.0f - r);
    s.d_input.set(kR, d_r);
    s.d_recurrent.set(kR, d_r);
    s.d_recurrent.set(kZ, d_z);
    s.d_recurrent.set(kG, d_g * r);
  }
};

struct Lstm : CellDefaults {
  enum { kI, kF, kG, kO };
  static constexpr int kGates = 4, kSaved = 4, kStates = 2;

  template <int kStage, class Step>
  static SEQJAX_INLINE void forward(const Step& s) {
    const Vector i = sigmoid(s.sum(kI)), f = sigmoid(s.sum(kF)), g = tanh(s.sum(kG)), o = sigmoid(s.sum(kO));
    const Vector c = s.save(kF, f) * s.prev[1] + s.save(kI, i) * s.save(kG, g);
    s.next.set(0, s.save(kO, o) * tanh(c));
    s.next.set(1, c);
  }

  template <int kStage>
  static SEQJAX_INLINE void backward(const BackwardStep& s) {
    const Vector i = s.saved[kI], f = s.saved[kF], g = s.saved[kG], o = s.saved[kO], c_prev = s.prev[1];
    const Vector tanh_c = tanh(f * c_prev + i * g), d_h = s.d_state[0];
    const Vector d_c = s.d_state[1] + d_h * o * (1.0f - tanh_c * tanh_c);
    s.d_input.set(kI, d_c * g * i * (1.0f - i));
    s.d_input.set(kF, d_c * c_prev * f * (1.0f - f));
    s.d_input.set(kG, d_c * i * (1.0f - g * g));
    s.d_input.set(kO, d_h * tanh_c * o * (1.0f - o));
    s.d_state.set(0, Vector{});
    s.d_state.set(1, d_c * f);
  }
};

template <class Cell>
constexpr Range gates_of_stage(int stage) {
  if (Cell::kStages == 1) return {0, Cell::kGates};
  return stage == 0 ? Range{0, Cell::kGates - 1} : Range{Cell::kGates - 1, Cell::kGates};
}
