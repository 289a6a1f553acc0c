// The time loop, going back. Only the state's gradient is sequential; the rest is made a block at a time.

template <class Cell>
class Backward {
 public:
  Backward(const Sizes& s, Workspace& workspace)
      : gates_{Cell::kGates, s.hidden},
        states_{Cell::kStates, s.hidden},
        w_input_(workspace, s.lookup ? 0 : s.features, gates_),
        w_hidden_(workspace, s.hidden, gates_),
        xs_by_feature_(workspace.matrix(s.lookup ? 0 : s.features, block_capacity(s))),
        operands_by_unit_(workspace.matrix(Cell::kStages * gates_.padded, block_capacity(s))),
        d_xs_(workspace.matrix(s.lookup ? 0 : block_capacity(s), s.features)),
        operands_(workspace.matrix(block_capacity(s), Cell::kStages * gates_.padded)),
        d_inputs_(workspace.matrix(block_capacity(s), gates_.width())),
        d_recurrent_(Cell::kHiddenBias ? workspace.matrix(block_capacity(s), gates_.width()) : d_inputs_),
        positions_(reinterpret_cast<int64_t*>(workspace.floats(2 * block_capacity(s)))),
        d_state_(workspace.matrix(s.rows(), states_.width())),
        d_operand_(workspace.matrix(s.rows(), gates_.padded)) {
    if (!s.chunk) return;
    forward_.emplace(s, workspace);
    replayed_ = workspace.floats(s.rows() * step_history<Cell>(s, nullptr).row_size());
  }

  void run(const Problem& p, const Schedule& schedule, Team& team) {
    team.split(p.hidden, kPanel, team.size(),
               [&](Range columns) { w_hidden_.pack(p.weights.hidden, columns); });
    if (p.d_xs)
      team.split(p.features, kPanel, team.size(),
                 [&](Range columns) { w_input_.pack(p.weights.input, columns); });
    zero_padded_steps(p, p.d_xs, p.features, team);
    if (p.d_weights.bias) clear_weight_gradients(p, /*even_products=*/schedule.steps() == 0);
    for (int64_t slot = 0; slot < p.rows(); ++slot) {
      states_.pad_row(d_state_[slot], p.d_final_carry + schedule.slot(slot).row * Cell::kStates * p.hidden);
    }
    if (forward_) {
      forward_->pack(p, team);
      History history = step_history<Cell>(p, replayed_);
      for (int64_t chunk = divide_up(schedule.steps(), p.chunk) - 1; chunk >= 0; --chunk) {
        history.first = chunk * p.chunk;
        forward_->replay(p, schedule, chunk, history, team);
        retreat(p, schedule, steps_of_chunk(p, schedule, chunk), history, team);
      }
    } else {
      retreat(p, schedule, {0, schedule.steps()}, step_history<Cell>(p, p.saved), team);
    }
    for (int64_t slot = 0; slot < p.rows(); ++slot) {
      if (schedule.slot(slot).starts_cleared) zero(d_state_[slot], states_.width());
      states_.unpad_row(p.d_carry + schedule.slot(slot).row * Cell::kStates * p.hidden, d_state_[slot]);
    }
  }

 private:
  // One step of one strand.
  struct Place {
    const Problem& p;
    const Strand& strand;
    History history;
    int64_t step, line;
  };

  void retreat(const Problem& p, const Schedule& schedule, Range steps, History history, Team& team) {
    const std::vector<Range> blocks = schedule.blocks(steps, block_capacity(p));
    for (auto block = blocks.rbegin(); block != blocks.rend(); ++block) {
      share_block(schedule, *block, gates_, team, [&](const Strand& strand, Crew crew) {
        run_steps({p, strand, history, block->end, strand.lines.end}, crew, team);
        exchange_inputs(p, strand, crew, team);
      });
      if (!p.d_weights.bias) continue;
      const int64_t lines = schedule.count(*block, p.rows());
      team.split(gates_.width(), kShare, team.size(), [&](Range columns) {
        add_weight_gradients(p, lines, columns, /*first=*/block->end == schedule.steps());
      });
    }
  }

  // A product needs all of a step's units, so threads meet before it. It then runs on into the next gates.
  void run_steps(Place at, Crew crew, Team& team) {
    const Strand& strand = at.strand;
    const auto by_units = [&](const auto& work) { team.split(gates_.padded, kShare, crew.for_steps, work); };
    while (at.step > strand.steps.begin) {
      const Place later = at;
      at.line -= strand.active(--at.step);
      by_units([this, at, later](Range units) {
        if (later.step < at.strand.steps.end) propagate<0>(later, units);
        differentiate_gates<Cell::kStages - 1>(at, units);
      });
      if constexpr (Cell::kStages == 2) {
        by_units([this, at](Range units) {
          propagate<1>(at, units);
          differentiate_gates<0>(at, units);
        });
      }
    }
    by_units([this, at](Range units) { propagate<0>(at, units); });
  }

  // From a stage's gates, through W, to its operand.
  template <int kStage>
  void propagate(const Place& at, Range units) {
    constexpr Range kGates = gates_of_stage<Cell>(kStage);
    const int64_t rows = at.strand.active(at.step);
    if (!rows) return;
    const Matrix result = (kStage ? d_operand_ : d_state_).from(at.strand.slots.begin, units.begin);
    multiply({d_recurrent_.from(at.line, kGates.begin * gates_.padded),
              w_hidden_.from(kGates.begin, units.begin), result, kStage ? Matrix{} : result},
             rows, units.size(), kGates.size() * gates_.padded);
  }

  template <int kStage>
  void differentiate_gates(const Place& at, Range units) {
    const Problem& p = at.p;
    const Schedule& schedule = at.strand.schedule;
    const int64_t padded = gates_.padded, real = gates_.real(units), rows = at.strand.active(at.step);
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t slot = at.strand.slots.begin + i, line = at.line + i;
      float* record = at.history.at(schedule.slot(slot).row, at.step);
      const Parts before{record, padded}, saved{record + Cell::kStates * padded, padded};
      const Parts d_state{d_state_[slot], padded}, d_operand{d_operand_[slot], padded};
      const Parts d_input{d_inputs_[line], padded}, d_recurrent{d_recurrent_[line], padded};
      const Parts operand{operands_[line] + padded, padded};
      if (kStage + 1 == Cell::kStages) {
        const Schedule::Entry entry = schedule.entry(at.step, slot);
        for (int part = 0; entry.cleared && part < Cell::kStates; ++part)
          zero(d_state.data + part * padded + units.begin, units.size());
        if (p.d_ys) add(d_state.data + units.begin, p.d_ys + entry.position * p.hidden + units.begin, real);
        copy(operands_[line] + units.begin, record + units.begin, units.size());
      }
      for (int64_t u = units.begin; u < units.end; u += kLanes) {
        // Processors do not foresee that the record before this one comes next.
        for (int part = 0; part < Cell::kStates + Cell::kSaved; ++part)
          __builtin_prefetch(record - at.history.record_size + part * padded + u, 0, 2);
        Cell::template backward<kStage>({before.at(u), saved.at(u), d_state.at(u), d_input.at(u),
                                         d_recurrent.at(u), operand.at(u), d_operand.at(u)});
      }
      // An infinite input makes NaN of the padding, and the products that follow read it.
      for (int gate = 0; real < units.size() && gate < gates_of_stage<Cell>(kStage).end; ++gate) {
        zero(d_input.data + gate * padded + p.hidden, padded - p.hidden);
        zero(d_recurrent.data + gate * padded + p.hidden, padded - p.hidden);
      }
    }
  }

  // Writes the inputs' gradients, and lays out what the weights' gradients multiply.
  void exchange_inputs(const Problem& p, const Strand& strand, Crew crew, Team& team) {
    team.split(strand.lines.size(), kTileRows, crew.for_blocks, [&](Range some) {
      const int64_t first = strand.lines.begin + some.begin;
      if (p.d_xs) {
        multiply({d_inputs_.from(first), w_input_.from(0, 0), d_xs_.from(first), {}}, some.size(),
                 round_up(p.features, kLanes), gates_.width());
      }
      strand.for_each_line(some, [&](int64_t line, int64_t position) {
        positions_[line] = position;
        if (p.d_xs) copy(p.d_xs + position * p.features, d_xs_[line], p.features);
      });
      if (!p.d_weights.bias) return;
      transpose(operands_by_unit_.data + first, operands_by_unit_.stride, some.size(),
                Cell::kStages * gates_.padded, [&](int64_t i) { return operands_[first + i]; });
      if (p.lookup) return;
      transpose(xs_by_feature_.data + first, xs_by_feature_.stride, some.size(), p.features,
                [&](int64_t i) { return p.xs + positions_[first + i] * p.features; });
    });
  }

  // The first block's products overwrite their results, which saves a pass over them.
  void clear_weight_gradients(const Problem& p, bool even_products) {
    const int64_t width = Cell::kGates * p.hidden;
    zero(p.d_weights.bias, width);
    if (Cell::kHiddenBias) zero(p.d_weights.hidden_bias, p.hidden);
    if (even_products || p.lookup) zero(p.d_weights.input, p.features * width);
    if (even_products) zero(p.d_weights.hidden, p.hidden * width);
  }

  // A panel of the gates' gradients is copied once, and serves both matrices and the bias.
  void add_weight_gradients(const Problem& p, int64_t lines, Range columns, bool first_block) {
    alignas(64) float panel[kMostDepth * kPanel];
    const int64_t padded = gates_.padded, width = Cell::kGates * p.hidden;
    for (int64_t column = columns.begin, span; column < columns.end; column += span) {
      const int64_t gate = column / padded, unit = column % padded, to = gate * p.hidden + unit;
      span = std::min({kPanel, padded - unit, columns.end - column});
      const int64_t real = gates_.real({unit, unit + span});
      const bool last_gate = gate + 1 == Cell::kGates;
      const Matrix d_w_input{p.d_weights.input + to, width}, d_w_hidden{p.d_weights.hidden + to, width};
      const Matrix operands = operands_by_unit_.from(Cell::kStages == 2 && last_gate ? padded : 0);
      for (int64_t line = 0; line < lines; line += kMostDepth) {
        const int64_t depth = std::min(kMostDepth, lines - line);
        const auto add_product = [&](Matrix left, int64_t rows, Matrix total) {
          multiply({left.from(0, line), {panel, 0}, total, first_block && !line ? Matrix{} : total}, rows,
                   real, depth);
        };
        fill_panel(panel, d_inputs_.from(line, column), depth, real, p.d_weights.bias + to);
        if (p.lookup) {
          for (int64_t i = 0; i < depth; ++i)
            add(d_w_input[p.indices[positions_[line + i]]], panel + i * kPanel, real);
        } else {
          add_product(xs_by_feature_, p.features, d_w_input);
        }
        if (Cell::kHiddenBias && last_gate)
          fill_panel(panel, d_recurrent_.from(line, column), depth, real, p.d_weights.hidden_bias + unit);
        add_product(operands, p.hidden, d_w_hidden);
      }
    }
  }

  // Also adds the rows to `total`. They are summed apart first, so that no small term meets a large total.
  static void fill_panel(float* panel, Matrix rows, int64_t depth, int64_t columns, float* total) {
    float sums[kPanel] = {};
    for (int64_t i = 0; i < depth; ++i) {
      for (int64_t j = 0; j < columns; j += kLanes) {
        const Vector value = load(rows[i] + j);
        store(panel + i * kPanel + j, value);
        store(sums + j, load(sums + j) + value);
      }
    }
    add(total, sums, columns);
  }

  GateLayout gates_, states_;
  PackedTranspose w_input_, w_hidden_;
  // The left sides of the weights' gradients, with a column for each line of the block.
  Matrix xs_by_feature_, operands_by_unit_;
  // By line of the block.
  Matrix d_xs_, operands_, d_inputs_, d_recurrent_;
  int64_t* positions_;
  // By slot.
  Matrix d_state_, d_operand_;
  // For chunks.
  std::optional<Forward<Cell>> forward_;
  float* replayed_ = nullptr;
};
