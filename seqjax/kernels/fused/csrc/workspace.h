// A bump allocator over the workspace, and weight packing.

// With a null base it only measures.
class Workspace {
 public:
  explicit Workspace(float* base) : base_(base) {}

  float* floats(int64_t count) {
    float* start = base_ ? base_ + used_ : nullptr;
    used_ += round_up(count, 16);
    return start;
  }

  // A stride of an odd number of cache lines avoids cache set conflicts.
  static int64_t padded_stride(int64_t floats) { return round_up(floats, 16) | 16; }

  Matrix matrix(int64_t rows, int64_t columns) {
    return {floats(rows * padded_stride(columns)), padded_stride(columns)};
  }

  int64_t used() const { return used_; }

 private:
  float* base_;
  int64_t used_ = 0;
};

// A weight matrix's columns: `gates` runs of `hidden`, each padded to whole vectors in the workspace.
struct GateLayout {
  int64_t gates, hidden;
  int64_t padded = round_up(hidden, kLanes);

  int64_t width() const { return gates * padded; }
  // How many of `units` are not padding.
  int64_t valid(Range units) const { return std::min(units.end, hidden) - units.begin; }

  void pad_row(float* to, const float* from) const {
    for (int64_t gate = 0; gate < gates; ++gate) {
      copy(to + gate * padded, from + gate * hidden, hidden);
      zero(to + gate * padded + hidden, padded - hidden);
    }
  }

  void unpad_row(float* to, const float* from) const {
    for (int64_t gate = 0; gate < gates; ++gate) copy(to + gate * hidden, from + gate * padded, hidden);
  }
};

// W[depth, gates * hidden] as one set of panels for each gate, each panel contiguous.
class PackedWeights {
 public:
  PackedWeights(Workspace& workspace, int64_t depth, GateLayout layout)
      : layout_(layout),
        depth_(depth),
        gate_size_(depth * round_up(layout.hidden, kPanelWidth)),
        data_(workspace.floats(layout.gates * gate_size_)) {}

  Panels gate(int64_t gate, int64_t unit) const {
    return Panels{data_ + gate * gate_size_, depth_ * kPanelWidth}.from(0, unit);
  }

  void pack(const float* weights, Range units) {
    // A few rows at a time, so that both the reads and the writes are sequential.
    for (int64_t first = 0; first < depth_; first += 8) {
      for (int64_t gate = 0; gate < layout_.gates; ++gate) {
        for (int64_t unit = units.begin; unit < units.end; unit += kPanelWidth) {
          const int64_t valid = layout_.valid({unit, unit + kPanelWidth});
          for (int64_t k = first; k < std::min(first + 8, depth_); ++k) {
            float* to = data_ + gate * gate_size_ + unit * depth_ + k * kPanelWidth;
            const float* from = weights + (k * layout_.gates + gate) * layout_.hidden + unit;
            if (valid == kPanelWidth) {
              copy(to, from, kPanelWidth);
            } else {
              copy(to, from, valid);
              zero(to + valid, kPanelWidth - valid);
            }
          }
        }
      }
    }
  }

 private:
  GateLayout layout_;
  int64_t depth_, gate_size_;
  float* data_;
};

// The transpose of W[columns, gates * hidden], with each gate's rows padded, as one set of panels.
class PackedTranspose {
 public:
  PackedTranspose(Workspace& workspace, int64_t columns, GateLayout layout)
      : layout_(layout),
        columns_(columns),
        data_(workspace.floats(layout.width() * round_up(columns, kPanelWidth))) {}

  Panels from(int64_t gate, int64_t column) const {
    return Panels{data_, layout_.width() * kPanelWidth}.from(gate * layout_.padded, column);
  }

  void pack(const float* weights, Range columns) {
    const int64_t hidden = layout_.hidden, stride = layout_.gates * hidden;
    for (int64_t column = columns.begin; column < columns.end; column += kPanelWidth) {
      const int64_t valid = std::min(kPanelWidth, columns_ - column);
      for (int64_t gate = 0; gate < layout_.gates; ++gate) {
        float* to = data_ + column * layout_.width() + gate * layout_.padded * kPanelWidth;
        const float* from = weights + column * stride + gate * hidden;
        const int64_t filled = valid == kPanelWidth ? hidden : 0;
        zero(to + filled * kPanelWidth, (layout_.padded - filled) * kPanelWidth);
        transpose(to, kPanelWidth, valid, hidden, [&](int64_t j) { return from + j * stride; });
      }
    }
  }

 private:
  GateLayout layout_;
  int64_t columns_;
  float* data_;
};
