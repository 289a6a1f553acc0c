// The forward pass.

template <class Cell>
class Forward {
 public:
  Forward(const Sizes& s, Workspace& workspace)
      : gates_{Cell::kGates, s.hidden},
        states_{Cell::kStates, s.hidden},
        w_input_(workspace, s.lookup ? 0 : s.features, gates_),
        w_hidden_(workspace, s.hidden, gates_),
        bias_(workspace.floats(gates_.width())),
        hidden_bias_(workspace.floats(gates_.width())),
        xs_(workspace.matrix(s.lookup ? 0 : block_capacity(s), s.features)),
        projections_(workspace.matrix(s.lookup ? s.features : block_capacity(s), gates_.width())),
        recurrent_(workspace.matrix(s.rows(), gates_.width())),
        operand_(workspace.matrix(s.rows(), gates_.padded)),
        state_{workspace.matrix(s.rows(), states_.width()), workspace.matrix(s.rows(), states_.width())} {}

  void run(const Problem& p, const Schedule& schedule, ThreadPool& pool) {
    pack(p, pool);
    zero_padded_steps(p, p.ys, p.hidden, pool);
    for (int64_t slot = 0; slot < p.rows(); ++slot) {
      states_.pad_row(state_[0][slot], p.carry + schedule.slot(slot).row * Cell::kStates * p.hidden);
      if (schedule.slot(slot).starts_with_reset) zero(state_[0][slot], states_.width());
    }
    if (p.chunk && p.residuals) {
      for (int64_t chunk = 0; chunk * p.chunk < schedule.steps(); ++chunk) {
        const Range steps = steps_of_chunk(p, schedule, chunk);
        for (int64_t slot = 0; slot < schedule.active(steps.begin); ++slot) {
          copy(chunk_checkpoints<Cell>(p, p.residuals).at(schedule.slot(slot).row, chunk),
               state_[steps.begin % 2][slot], states_.width());
        }
        forward_sweep(p, schedule, steps, Residuals{}, pool);
      }
    } else {
      forward_sweep(p, schedule, {0, schedule.steps()}, step_residuals<Cell>(p, p.residuals), pool);
    }
    for (int64_t slot = 0; slot < p.rows(); ++slot) {
      const Schedule::Slot& row = schedule.slot(slot);
      states_.unpad_row(p.final_carry + row.row * Cell::kStates * p.hidden, state_[row.length % 2][slot]);
    }
  }

  void pack(const Problem& p, ThreadPool& pool) {
    gates_.pad_row(bias_, p.weights.bias);
    zero(hidden_bias_, gates_.width());
    if (Cell::kHiddenBias)
      copy(hidden_bias_ + gates_.width() - gates_.padded, p.weights.hidden_bias, p.hidden);
    for (int64_t index = 0; p.lookup && index < p.features; ++index) {
      gates_.pad_row(projections_[index], p.weights.input + index * Cell::kGates * p.hidden);
      add(projections_[index], bias_, gates_.width());
    }
    pool.parallel_for(gates_.padded, kPanelWidth, pool.size(), [&](Range units) {
      w_input_.pack(p.weights.input, units);
      w_hidden_.pack(p.weights.hidden, units);
    });
  }

  // Gradient checkpointing: runs a chunk again from its checkpoint, this time saving residuals.
  void recompute(const Problem& p, const Schedule& schedule, int64_t chunk, Residuals residuals,
                 ThreadPool& pool) {
    const Range steps = steps_of_chunk(p, schedule, chunk);
    for (int64_t slot = 0; slot < schedule.active(steps.begin); ++slot) {
      copy(state_[steps.begin % 2][slot],
           chunk_checkpoints<Cell>(p, p.residuals).at(schedule.slot(slot).row, chunk), states_.width());
    }
    forward_sweep(p, schedule, steps, residuals, pool);
  }

 private:
  // One step of one shard.
  struct StepContext {
    const Problem& p;
    const Shard& shard;
    Residuals residuals;
    int64_t step, packed_row;
  };

  void forward_sweep(const Problem& p, const Schedule& schedule, Range steps, Residuals residuals,
                     ThreadPool& pool) {
    for (const Range block : schedule.blocks(steps, block_capacity(p))) {
      for_each_shard(schedule, block, gates_, pool, [&](const Shard& shard, ThreadCounts threads) {
        if (!p.lookup) project_inputs(p, shard, threads, pool);
        for (StepContext at{p, shard, residuals, block.begin, shard.packed_rows.begin};
             at.packed_row < shard.packed_rows.end; at.packed_row += shard.active(at.step++)) {
          pool.parallel_for(gates_.padded, kUnitGrain, threads.per_step,
                            [this, at](Range units) { run_stage<0>(at, units); });
          if constexpr (Cell::kStages == 2) {
            pool.parallel_for(gates_.padded, kUnitGrain, threads.per_step,
                              [this, at](Range units) { run_stage<1>(at, units); });
          }
        }
      });
    }
  }

  void project_inputs(const Problem& p, const Shard& shard, ThreadCounts threads, ThreadPool& pool) {
    pool.parallel_for(shard.packed_rows.size(), 1, threads.per_block, [&](Range packed_rows) {
      shard.for_each_packed_row(packed_rows, [&](int64_t packed_row, int64_t position) {
        copy(xs_[packed_row], p.xs + position * p.features, p.features);
      });
    });
    pool.parallel_for(gates_.padded, kUnitGrain, threads.per_block, [&](Range units) {
      for (int64_t gate = 0; gate < Cell::kGates; ++gate) {
        const int64_t packed_row = shard.packed_rows.begin, column = gate * gates_.padded + units.begin;
        gemm({xs_.from(packed_row),
              w_input_.gate(gate, units.begin),
              projections_.from(packed_row, column),
              {bias_ + column, 0}},
             shard.packed_rows.size(), units.size(), p.features);
      }
    });
  }

  template <int kStage>
  void run_stage(const StepContext& at, Range units) {
    constexpr Range kGates = gates_of_stage<Cell>(kStage);
    const Range slots{at.shard.slots.begin, at.shard.slots.begin + at.shard.active(at.step)};
    const Matrix lhs = kStage ? operand_ : state_[at.step % 2];
    for (int64_t i = 0; i < kGates.size(); ++i) {
      // The order alternates, so that a step starts with the weights that the last one left in the cache.
      const int64_t gate = at.step % 2 ? kGates.end - 1 - i : kGates.begin + i,
                    column = gate * gates_.padded + units.begin;
      const Matrix addend{Cell::kHiddenBias ? hidden_bias_ + column : nullptr, 0};
      gemm({lhs.from(slots.begin), w_hidden_.gate(gate, units.begin), recurrent_.from(slots.begin, column),
            addend},
           slots.size(), units.size(), gates_.hidden);
    }
    at.residuals.data ? apply_gates<kStage, true>(at, slots, units)
                      : apply_gates<kStage, false>(at, slots, units);
  }

  template <int kStage, bool kSaveResiduals>
  void apply_gates(const StepContext& at, Range slots, Range units) {
    const Problem& p = at.p;
    const Schedule& schedule = at.shard.schedule;
    const int64_t padded = gates_.padded;
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      const Schedule::Entry entry = schedule.entry(at.step, slot);
      float* record = kSaveResiduals ? at.residuals.at(schedule.slot(slot).row, at.step) : recurrent_[slot];
      const StridedView input{
          projections_[p.lookup ? p.indices[entry.position] : at.packed_row + slot - slots.begin], padded};
      const StridedView recurrent{recurrent_[slot], padded}, operand{operand_[slot], padded};
      const StridedView prev{state_[at.step % 2][slot], padded}, next{state_[1 - at.step % 2][slot], padded};
      const StridedView saved_state{record, padded}, saved{record + Cell::kStates * padded, padded};
      for (int64_t u = units.begin; u < units.end; u += kLanes) {
        for (int part = 0; kSaveResiduals && kStage == 0 && part < Cell::kStates; ++part)
          saved_state.at(u).set(part, prev.at(u)[part]);
        Cell::template forward<kStage>(ForwardStep<kSaveResiduals>{input.at(u), recurrent.at(u), prev.at(u),
                                                                   next.at(u), operand.at(u), saved.at(u)});
      }
      if (kStage + 1 < Cell::kStages) continue;
      if (p.ys)
        copy(p.ys + entry.position * p.hidden + units.begin, next.data + units.begin, gates_.valid(units));
      for (int part = 0; entry.reset_follows && part < Cell::kStates; ++part)
        zero(next.data + part * padded + units.begin, units.size());
    }
  }

  GateLayout gates_, states_;
  PackedWeights w_input_, w_hidden_;
  float *bias_, *hidden_bias_;
  // Indexed by packed row; with a lookup, `projections_` is indexed by the input.
  Matrix xs_, projections_;
  // Indexed by slot. The state is double-buffered, since a thread may write it while another still reads.
  Matrix recurrent_, operand_, state_[2];
};
