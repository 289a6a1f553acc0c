// The time loop, going forward.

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
        inputs_(workspace.matrix(s.lookup ? s.features : block_capacity(s), gates_.width())),
        recurrent_(workspace.matrix(s.rows(), gates_.width())),
        operand_(workspace.matrix(s.rows(), gates_.padded)),
        state_{workspace.matrix(s.rows(), states_.width()), workspace.matrix(s.rows(), states_.width())} {}

  void run(const Problem& p, const Schedule& schedule, Team& team) {
    pack(p, team);
    zero_padded_steps(p, p.ys, p.hidden, team);
    for (int64_t slot = 0; slot < p.rows(); ++slot) {
      states_.pad_row(state_[0][slot], p.carry + schedule.slot(slot).row * Cell::kStates * p.hidden);
      if (schedule.slot(slot).starts_cleared) zero(state_[0][slot], states_.width());
    }
    if (p.chunk && p.saved) {
      for (int64_t chunk = 0; chunk * p.chunk < schedule.steps(); ++chunk) {
        const Range steps = steps_of_chunk(p, schedule, chunk);
        for (int64_t slot = 0; slot < schedule.active(steps.begin); ++slot) {
          copy(chunk_history<Cell>(p, p.saved).at(schedule.slot(slot).row, chunk),
               state_[steps.begin % 2][slot], states_.width());
        }
        advance(p, schedule, steps, History{}, team);
      }
    } else {
      advance(p, schedule, {0, schedule.steps()}, step_history<Cell>(p, p.saved), team);
    }
    for (int64_t slot = 0; slot < p.rows(); ++slot) {
      const Schedule::Slot& row = schedule.slot(slot);
      states_.unpad_row(p.final_carry + row.row * Cell::kStates * p.hidden, state_[row.length % 2][slot]);
    }
  }

  void pack(const Problem& p, Team& team) {
    gates_.pad_row(bias_, p.weights.bias);
    zero(hidden_bias_, gates_.width());
    if (Cell::kHiddenBias)
      copy(hidden_bias_ + gates_.width() - gates_.padded, p.weights.hidden_bias, p.hidden);
    for (int64_t index = 0; p.lookup && index < p.features; ++index) {
      gates_.pad_row(inputs_[index], p.weights.input + index * Cell::kGates * p.hidden);
      add(inputs_[index], bias_, gates_.width());
    }
    team.split(gates_.padded, kPanel, team.size(), [&](Range units) {
      w_input_.pack(p.weights.input, units);
      w_hidden_.pack(p.weights.hidden, units);
    });
  }

  // Runs a chunk again from its saved state, this time recording its steps.
  void replay(const Problem& p, const Schedule& schedule, int64_t chunk, History history, Team& team) {
    const Range steps = steps_of_chunk(p, schedule, chunk);
    for (int64_t slot = 0; slot < schedule.active(steps.begin); ++slot) {
      copy(state_[steps.begin % 2][slot], chunk_history<Cell>(p, p.saved).at(schedule.slot(slot).row, chunk),
           states_.width());
    }
    advance(p, schedule, steps, history, team);
  }

 private:
  // One step of one strand.
  struct Place {
    const Problem& p;
    const Strand& strand;
    History history;
    int64_t step, line;
  };

  void advance(const Problem& p, const Schedule& schedule, Range steps, History history, Team& team) {
    for (const Range block : schedule.blocks(steps, block_capacity(p))) {
      share_block(schedule, block, gates_, team, [&](const Strand& strand, Crew crew) {
        if (!p.lookup) project(p, strand, crew, team);
        for (Place at{p, strand, history, block.begin, strand.lines.begin}; at.line < strand.lines.end;
             at.line += strand.active(at.step++)) {
          team.split(gates_.padded, kShare, crew.for_steps,
                     [this, at](Range units) { run_stage<0>(at, units); });
          if constexpr (Cell::kStages == 2) {
            team.split(gates_.padded, kShare, crew.for_steps,
                       [this, at](Range units) { run_stage<1>(at, units); });
          }
        }
      });
    }
  }

  void project(const Problem& p, const Strand& strand, Crew crew, Team& team) {
    team.split(strand.lines.size(), 1, crew.for_blocks, [&](Range lines) {
      strand.for_each_line(lines, [&](int64_t line, int64_t position) {
        copy(xs_[line], p.xs + position * p.features, p.features);
      });
    });
    team.split(gates_.padded, kShare, crew.for_blocks, [&](Range units) {
      for (int64_t gate = 0; gate < Cell::kGates; ++gate) {
        const int64_t line = strand.lines.begin, column = gate * gates_.padded + units.begin;
        multiply({xs_.from(line),
                  w_input_.gate(gate, units.begin),
                  inputs_.from(line, column),
                  {bias_ + column, 0}},
                 strand.lines.size(), units.size(), p.features);
      }
    });
  }

  template <int kStage>
  void run_stage(const Place& at, Range units) {
    constexpr Range kGates = gates_of_stage<Cell>(kStage);
    const Range slots{at.strand.slots.begin, at.strand.slots.begin + at.strand.active(at.step)};
    const Matrix left = kStage ? operand_ : state_[at.step % 2];
    for (int64_t i = 0; i < kGates.size(); ++i) {
      // Back and forth, so that a step starts with the weights that the last one left in the cache.
      const int64_t gate = at.step % 2 ? kGates.end - 1 - i : kGates.begin + i,
                    column = gate * gates_.padded + units.begin;
      const Matrix addend{Cell::kHiddenBias ? hidden_bias_ + column : nullptr, 0};
      multiply({left.from(slots.begin), w_hidden_.gate(gate, units.begin),
                recurrent_.from(slots.begin, column), addend},
               slots.size(), units.size(), gates_.hidden);
    }
    at.history.data ? apply_gates<kStage, true>(at, slots, units)
                    : apply_gates<kStage, false>(at, slots, units);
  }

  template <int kStage, bool kSaving>
  void apply_gates(const Place& at, Range slots, Range units) {
    const Problem& p = at.p;
    const Schedule& schedule = at.strand.schedule;
    const int64_t padded = gates_.padded;
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      const Schedule::Entry entry = schedule.entry(at.step, slot);
      float* record = kSaving ? at.history.at(schedule.slot(slot).row, at.step) : recurrent_[slot];
      const Parts input{inputs_[p.lookup ? p.indices[entry.position] : at.line + slot - slots.begin], padded};
      const Parts recurrent{recurrent_[slot], padded}, operand{operand_[slot], padded};
      const Parts before{state_[at.step % 2][slot], padded}, after{state_[1 - at.step % 2][slot], padded};
      const Parts saved_state{record, padded}, saved{record + Cell::kStates * padded, padded};
      for (int64_t u = units.begin; u < units.end; u += kLanes) {
        for (int part = 0; kSaving && kStage == 0 && part < Cell::kStates; ++part)
          saved_state.at(u).set(part, before.at(u)[part]);
        Cell::template forward<kStage>(ForwardStep<kSaving>{input.at(u), recurrent.at(u), before.at(u),
                                                            after.at(u), operand.at(u), saved.at(u)});
      }
      if (kStage + 1 < Cell::kStages) continue;
      if (p.ys)
        copy(p.ys + entry.position * p.hidden + units.begin, after.data + units.begin, gates_.real(units));
      for (int part = 0; entry.cleared && part < Cell::kStates; ++part)
        zero(after.data + part * padded + units.begin, units.size());
    }
  }

  GateLayout gates_, states_;
  PackedWeights w_input_, w_hidden_;
  float *bias_, *hidden_bias_;
  // By line of the block; with a lookup, `inputs_` is by index.
  Matrix xs_, inputs_;
  // By slot. Steps alternate between two states, since a thread may write one while another still reads.
  Matrix recurrent_, operand_, state_[2];
};
