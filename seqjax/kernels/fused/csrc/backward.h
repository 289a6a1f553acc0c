// Backpropagation through time. Only the state's gradient is sequential; the rest is computed per block.

template <class Cell>
class Backward {
 public:
  Backward(const Sizes& s, Workspace& workspace)
      : gates_{Cell::kGates, s.hidden},
        states_{Cell::kStates, s.hidden},
        w_input_(workspace, s.lookup ? 0 : s.features, gates_),
        w_hidden_(workspace, s.hidden, gates_),
        xs_transposed_(workspace.matrix(s.lookup ? 0 : s.features, block_capacity(s))),
        operands_transposed_(workspace.matrix(Cell::kStages * gates_.padded, block_capacity(s))),
        d_xs_(workspace.matrix(s.lookup ? 0 : block_capacity(s), s.features)),
        operands_(workspace.matrix(block_capacity(s), Cell::kStages * gates_.padded)),
        d_inputs_(workspace.matrix(block_capacity(s), gates_.width())),
        d_recurrent_(Cell::kHiddenBias ? workspace.matrix(block_capacity(s), gates_.width()) : d_inputs_),
        positions_(reinterpret_cast<int64_t*>(workspace.floats(2 * block_capacity(s)))),
        d_state_(workspace.matrix(s.rows(), states_.width())),
        d_operand_(workspace.matrix(s.rows(), gates_.padded)) {
    if (!s.chunk) return;
    forward_.emplace(s, workspace);
    recomputed_ = workspace.floats(s.rows() * step_residuals<Cell>(s, nullptr).row_size());
  }

  void run(const Problem& p, const Schedule& schedule, ThreadPool& pool) {
    pool.parallel_for(p.hidden, kPanelWidth, pool.size(),
                      [&](Range columns) { w_hidden_.pack(p.weights.hidden, columns); });
    if (p.d_xs)
      pool.parallel_for(p.features, kPanelWidth, pool.size(),
                        [&](Range columns) { w_input_.pack(p.weights.input, columns); });
    zero_padded_steps(p, p.d_xs, p.features, pool);
    if (p.d_weights.bias) clear_weight_gradients(p, /*including_matrices=*/schedule.steps() == 0);
    for (int64_t slot = 0; slot < p.rows(); ++slot) {
      states_.pad_row(d_state_[slot], p.d_final_carry + schedule.slot(slot).row * Cell::kStates * p.hidden);
    }
    if (forward_) {
      forward_->pack(p, pool);
      Residuals residuals = step_residuals<Cell>(p, recomputed_);
      for (int64_t chunk = ceil_div(schedule.steps(), p.chunk) - 1; chunk >= 0; --chunk) {
        residuals.first = chunk * p.chunk;
        forward_->recompute(p, schedule, chunk, residuals, pool);
        backward_sweep(p, schedule, steps_of_chunk(p, schedule, chunk), residuals, pool);
      }
    } else {
      backward_sweep(p, schedule, {0, schedule.steps()}, step_residuals<Cell>(p, p.residuals), pool);
    }
    for (int64_t slot = 0; slot < p.rows(); ++slot) {
      if (schedule.slot(slot).starts_with_reset) zero(d_state_[slot], states_.width());
      states_.unpad_row(p.d_carry + schedule.slot(slot).row * Cell::kStates * p.hidden, d_state_[slot]);
    }
  }

 private:
  // One step of one shard.
  struct StepContext {
    const Problem& p;
    const Shard& shard;
    Residuals residuals;
    int64_t step, packed_row;
  };

  void backward_sweep(const Problem& p, const Schedule& schedule, Range steps, Residuals residuals,
                      ThreadPool& pool) {
    const std::vector<Range> blocks = schedule.blocks(steps, block_capacity(p));
    for (auto block = blocks.rbegin(); block != blocks.rend(); ++block) {
      for_each_shard(schedule, *block, gates_, pool, [&](const Shard& shard, ThreadCounts threads) {
        run_steps({p, shard, residuals, block->end, shard.packed_rows.end}, threads, pool);
        backprop_inputs(p, shard, threads, pool);
      });
      if (!p.d_weights.bias) continue;
      const int64_t packed_rows = schedule.count(*block, p.rows());
      pool.parallel_for(gates_.width(), kUnitGrain, pool.size(), [&](Range columns) {
        accumulate_weight_gradients(p, packed_rows, columns, /*first_block=*/block->end == schedule.steps());
      });
    }
  }

  // A GEMM reads all of a step's units, so a barrier precedes it. The gates that follow it need none.
  void run_steps(StepContext at, ThreadCounts threads, ThreadPool& pool) {
    const Shard& shard = at.shard;
    const auto parallel_over_units = [&](const auto& body) {
      pool.parallel_for(gates_.padded, kUnitGrain, threads.per_step, body);
    };
    while (at.step > shard.steps.begin) {
      const StepContext later = at;
      at.packed_row -= shard.active(--at.step);
      parallel_over_units([this, at, later](Range units) {
        if (later.step < at.shard.steps.end) backprop_recurrent<0>(later, units);
        backprop_gates<Cell::kStages - 1>(at, units);
      });
      if constexpr (Cell::kStages == 2) {
        parallel_over_units([this, at](Range units) {
          backprop_recurrent<1>(at, units);
          backprop_gates<0>(at, units);
        });
      }
    }
    parallel_over_units([this, at](Range units) { backprop_recurrent<0>(at, units); });
  }

  // From a stage's gates, through W, to its operand.
  template <int kStage>
  void backprop_recurrent(const StepContext& at, Range units) {
    constexpr Range kGates = gates_of_stage<Cell>(kStage);
    const int64_t rows = at.shard.active(at.step);
    if (!rows) return;
    const Matrix result = (kStage ? d_operand_ : d_state_).from(at.shard.slots.begin, units.begin);
    gemm({d_recurrent_.from(at.packed_row, kGates.begin * gates_.padded),
          w_hidden_.from(kGates.begin, units.begin), result, kStage ? Matrix{} : result},
         rows, units.size(), kGates.size() * gates_.padded);
  }

  template <int kStage>
  void backprop_gates(const StepContext& at, Range units) {
    const Problem& p = at.p;
    const Schedule& schedule = at.shard.schedule;
    const int64_t padded = gates_.padded, valid = gates_.valid(units), rows = at.shard.active(at.step);
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t slot = at.shard.slots.begin + i, packed_row = at.packed_row + i;
      float* record = at.residuals.at(schedule.slot(slot).row, at.step);
      const StridedView prev{record, padded}, saved{record + Cell::kStates * padded, padded};
      const StridedView d_state{d_state_[slot], padded}, d_operand{d_operand_[slot], padded};
      const StridedView d_input{d_inputs_[packed_row], padded}, d_recurrent{d_recurrent_[packed_row], padded};
      const StridedView operand{operands_[packed_row] + padded, padded};
      if (kStage + 1 == Cell::kStages) {
        const Schedule::Entry entry = schedule.entry(at.step, slot);
        for (int part = 0; entry.reset_follows && part < Cell::kStates; ++part)
          zero(d_state.data + part * padded + units.begin, units.size());
        if (p.d_ys) add(d_state.data + units.begin, p.d_ys + entry.position * p.hidden + units.begin, valid);
        copy(operands_[packed_row] + units.begin, record + units.begin, units.size());
      }
      for (int64_t u = units.begin; u < units.end; u += kLanes) {
        // Hardware prefetchers miss that records are read in reverse order.
        for (int part = 0; part < Cell::kStates + Cell::kSaved; ++part)
          __builtin_prefetch(record - at.residuals.record_size + part * padded + u, 0, 2);
        Cell::template backward<kStage>({prev.at(u), saved.at(u), d_state.at(u), d_input.at(u),
                                         d_recurrent.at(u), operand.at(u), d_operand.at(u)});
      }
      // An infinite input makes NaN of the padding, and the GEMMs that follow read it.
      for (int gate = 0; valid < units.size() && gate < gates_of_stage<Cell>(kStage).end; ++gate) {
        zero(d_input.data + gate * padded + p.hidden, padded - p.hidden);
        zero(d_recurrent.data + gate * padded + p.hidden, padded - p.hidden);
      }
    }
  }

  // Writes the inputs' gradients, and transposes the left operands of the weight-gradient GEMMs.
  void backprop_inputs(const Problem& p, const Shard& shard, ThreadCounts threads, ThreadPool& pool) {
    pool.parallel_for(shard.packed_rows.size(), kTileRows, threads.per_block, [&](Range range) {
      const int64_t first = shard.packed_rows.begin + range.begin;
      if (p.d_xs) {
        gemm({d_inputs_.from(first), w_input_.from(0, 0), d_xs_.from(first), {}}, range.size(),
             round_up(p.features, kLanes), gates_.width());
      }
      shard.for_each_packed_row(range, [&](int64_t packed_row, int64_t position) {
        positions_[packed_row] = position;
        if (p.d_xs) copy(p.d_xs + position * p.features, d_xs_[packed_row], p.features);
      });
      if (!p.d_weights.bias) return;
      transpose(operands_transposed_.data + first, operands_transposed_.stride, range.size(),
                Cell::kStages * gates_.padded, [&](int64_t i) { return operands_[first + i]; });
      if (p.lookup) return;
      transpose(xs_transposed_.data + first, xs_transposed_.stride, range.size(), p.features,
                [&](int64_t i) { return p.xs + positions_[first + i] * p.features; });
    });
  }

  // The first block's GEMMs overwrite their results, which saves a pass over them.
  void clear_weight_gradients(const Problem& p, bool including_matrices) {
    const int64_t width = Cell::kGates * p.hidden;
    zero(p.d_weights.bias, width);
    if (Cell::kHiddenBias) zero(p.d_weights.hidden_bias, p.hidden);
    if (including_matrices || p.lookup) zero(p.d_weights.input, p.features * width);
    if (including_matrices) zero(p.d_weights.hidden, p.hidden * width);
  }

  // A panel of the gates' gradients is packed once, and serves both matrices and the bias.
  void accumulate_weight_gradients(const Problem& p, int64_t packed_rows, Range columns, bool first_block) {
    alignas(64) float panel[kMaxDepth * kPanelWidth];
    const int64_t padded = gates_.padded, width = Cell::kGates * p.hidden;
    for (int64_t column = columns.begin, panel_width; column < columns.end; column += panel_width) {
      const int64_t gate = column / padded, unit = column % padded, offset = gate * p.hidden + unit;
      panel_width = std::min({kPanelWidth, padded - unit, columns.end - column});
      const int64_t valid = gates_.valid({unit, unit + panel_width});
      const bool last_gate = gate + 1 == Cell::kGates;
      const Matrix d_w_input{p.d_weights.input + offset, width},
          d_w_hidden{p.d_weights.hidden + offset, width};
      const Matrix operands = operands_transposed_.from(Cell::kStages == 2 && last_gate ? padded : 0);
      for (int64_t packed_row = 0; packed_row < packed_rows; packed_row += kMaxDepth) {
        const int64_t depth = std::min(kMaxDepth, packed_rows - packed_row);
        const auto accumulate = [&](Matrix lhs, int64_t rows, Matrix total) {
          gemm({lhs.from(0, packed_row), {panel, 0}, total, first_block && !packed_row ? Matrix{} : total},
               rows, valid, depth);
        };
        pack_panel_and_sum(panel, d_inputs_.from(packed_row, column), depth, valid,
                           p.d_weights.bias + offset);
        if (p.lookup) {
          for (int64_t i = 0; i < depth; ++i)
            add(d_w_input[p.indices[positions_[packed_row + i]]], panel + i * kPanelWidth, valid);
        } else {
          accumulate(xs_transposed_, p.features, d_w_input);
        }
        if (Cell::kHiddenBias && last_gate)
          pack_panel_and_sum(panel, d_recurrent_.from(packed_row, column), depth, valid,
                             p.d_weights.hidden_bias + unit);
        accumulate(operands, p.hidden, d_w_hidden);
      }
    }
  }

  // Also adds the rows to `total`. They are summed separately first, to limit rounding error.
  static void pack_panel_and_sum(float* panel, Matrix rows, int64_t depth, int64_t columns, float* total) {
    float sums[kPanelWidth] = {};
    for (int64_t i = 0; i < depth; ++i) {
      for (int64_t j = 0; j < columns; j += kLanes) {
        const Vector value = load(rows[i] + j);
        store(panel + i * kPanelWidth + j, value);
        store(sums + j, load(sums + j) + value);
      }
    }
    add(total, sums, columns);
  }

  GateLayout gates_, states_;
  PackedTranspose w_input_, w_hidden_;
  // The left operands of the weight-gradient GEMMs, with a column for each packed row.
  Matrix xs_transposed_, operands_transposed_;
  // Indexed by packed row.
  Matrix d_xs_, operands_, d_inputs_, d_recurrent_;
  int64_t* positions_;
  // Indexed by slot.
  Matrix d_state_, d_operand_;
  // For gradient checkpointing.
  std::optional<Forward<Cell>> forward_;
  float* recomputed_ = nullptr;
};
