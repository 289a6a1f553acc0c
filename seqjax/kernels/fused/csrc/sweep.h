// Runs a program's forward or backward code over a range of steps. The two differ only in their direction.

// What the forward code saves for the backward code: a record for each of a row's last `records` steps.
struct Residuals {
  float* data;
  int64_t row_size, records;
};

class Sweep {
 public:
  Sweep(const Program& program, const Code& code, const Sizes& s, Workspace& workspace)
      : program_(program),
        code_(code),
        backward_(&code == &program.backward),
        rows_(s.rows()),
        capacity_(block_capacity(s)),
        workload_(program, code, s),
        buffers_(program.buffers.size()),
        weights_(program.views.size()),
        positions_(reinterpret_cast<int64_t*>(workspace.floats(2 * capacity_))),
        records_(reinterpret_cast<int64_t*>(workspace.floats(2 * capacity_))),
        gradients_(program, code) {
    // The state is double-buffered: a step reads one half and writes the other.
    for (size_t i = 0; i < program.all(kState).size(); ++i) {
      const int64_t state = program.all(kState)[i];
      buffers_[state] = buffers_[program.all(kNext)[i]] = workspace.matrix(2 * rows_, padded_width(state));
    }
    for (const auto& section : code) {
      for (const Instruction& in : section) {
        if (in.op == Op::matmul && !weights_[in.index])
          weights_[in.index] = {workspace, program.views[in.index]};
        for (const Operand& operand : {in.result, in.operands[0], in.operands[1], in.operands[2]}) {
          if (operand.buffer < 0 || buffers_[operand.buffer].stride) continue;
          const Kind kind = program.buffers[operand.buffer].kind;
          const int64_t width = padded_width(operand.buffer);
          if (kind == kBlock) buffers_[operand.buffer] = workspace.matrix(block_capacity(s), width);
          if (kind == kStep) buffers_[operand.buffer] = workspace.matrix(rows_, width);
          if (kind == kTile || kind == kSums) buffers_[operand.buffer].stride = round_up(width, kMaxLanes);
        }
      }
    }
  }

  void prepare(const Problem& p, Residuals residuals, ThreadPool& pool) {
    residuals_ = residuals;
    allocate_for_threads(pool.size());
    for (const int64_t buffer : program_.all(kVectors)) buffers_[buffer] = {p.arrays[buffer], 0};
    for (const int64_t buffer : program_.all(kRecord)) buffers_[buffer] = {residuals.data, 1};
    for (const Kind kind : {kInput, kOutput}) {
      for (const int64_t buffer : program_.all(kind))
        buffers_[buffer] = {p.arrays[buffer], program_.width(buffer)};
    }
    tasks_.reserve(code_[kBefore].size() + code_[kEachStep].size() + code_[kAfter].size());
    for (const Section section : {kBefore, kEachStep, kAfter}) {
      sections_[section].begin = tasks_.size();
      for (const Instruction& in : code_[section]) {
        if (in.op != Op::outer && in.op != Op::scatter)
          tasks_.push_back(bind(p, in, backward_ && section == kEachStep));
      }
      sections_[section].end = tasks_.size();
    }
    gradients_.bind(p, buffers_);
    for (size_t index = 0; index < weights_.size(); ++index) {
      const View& view = program_.views[index];
      if (weights_[index])
        weights_[index].pack(p.arrays[view.buffer], pool,
                             threads_for(view.rows * view.columns * kRowWiseCost));
    }
  }

  // One array of a slot's state, between that step and the one before it.
  float* state(size_t array, int64_t step, int64_t slot) const {
    return buffers_[program_.all(kState)[array]][step % 2 * rows_ + slot];
  }

  // Starts a new sequence there. Going back, the gradient that has arrived is the initial carry's.
  void reset(const Problem& p, int64_t step, int64_t slot, int64_t row) const {
    for (size_t i = 0; i < program_.all(kState).size(); ++i) {
      const int64_t width = program_.width(program_.all(kState)[i]);
      if (backward_) {
        add(p.array(kInitialGradient, i) + row * width, state(i, step, slot), width);
        zero(state(i, step, slot), width);
      } else {
        copy(state(i, step, slot), p.array(kInitial, i) + row * width, width);
      }
    }
  }

  void run(const Problem& p, const Schedule& schedule, Range steps, ThreadPool& pool) const {
    std::vector<Range> blocks = schedule.blocks(steps, block_capacity(p));
    if (backward_) std::reverse(blocks.begin(), blocks.end());
    if (!backward_ && !p.mask && rows_ <= 128 * pool.size() &&
        !workload_.splits_columns(rows_, pool.size())) {
      // No thread needs another's results, so each runs through all the blocks at its own pace.
      return pool.parallel_for(rows_, 1, pool.size(), [&](Part slots) {
        const int64_t first = capacity_ / rows_ * slots.begin;
        for (const Range block : blocks)
          run_shard(p, {schedule, block, slots, {first, first + block.size() * slots.size()}},
                    {pool, 1, slots.index});
      });
    }
    for (const Range block : blocks) {
      const int64_t rows = schedule.active(block.begin);
      if (workload_.splits_columns(rows, pool.size())) {
        run_shard(p, {schedule, block, {0, rows}}, {pool, pool.size(), 0});
      } else {
        pool.parallel_for(rows, 1, pool.size(), [&](Part slots) {
          // A very large batch is cut into shards whose values stay in the cache.
          const int64_t shards = ceil_div(slots.size(), 128);
          for (int64_t shard = 0; shard < shards; ++shard)
            run_shard(p, {schedule, block, slots.part(shard, shards)}, {pool, 1, slots.index});
        });
      }
      gradients_.accumulate(schedule.count(block, rows), block.end == schedule.steps(), pool);
      collect_sums(p, pool.size());
    }
  }

 private:
  // The threads that run a shard, which are numbered from `first`.
  struct Team {
    ThreadPool& pool;
    int64_t size, first;
  };

  int64_t padded_width(int64_t buffer) const { return program_.width(buffer) + kMaxLanes - 1; }

  // The workspace's size is fixed before the number of threads is known, so these are on the heap.
  void allocate_for_threads(int64_t threads) {
    int64_t tile_width = 0, sums_width = 0, widest = 1;
    for (const int64_t buffer : program_.all(kTile)) {
      tile_width += buffers_[buffer].stride;
      widest = std::max(widest, program_.width(buffer));
    }
    for (const int64_t buffer : program_.all(kSums)) sums_width += buffers_[buffer].stride;
    // Enough rows to repay the cost of starting an instruction.
    tile_rows_ = std::clamp<int64_t>(4096 / widest, 1, std::min(capacity_, kMaxTileRows));
    heap_.reset(new float[threads * (tile_rows_ * tile_width + sums_width) + kMaxLanes]());
    float* next = heap_.get() + -reinterpret_cast<uintptr_t>(heap_.get()) % 64 / sizeof(float);
    for (const Kind kind : {kTile, kSums}) {
      for (const int64_t buffer : program_.all(kind)) {
        buffers_[buffer].data = next;
        next += threads * (kind == kTile ? tile_rows_ : 1) * buffers_[buffer].stride;
      }
    }
  }

  Task bind(const Problem& p, const Instruction& in, bool descends) const {
    const auto find = [&](const Operand& operand) {
      if (operand.buffer < 0) return Place{};
      const Matrix buffer = buffers_[operand.buffer];
      return Place{buffer.data + operand.offset,
                   buffer.stride,
                   program_.buffers[operand.buffer].kind,
                   in.is_scalar(operand),
                   operand.repeats > 1 ? operand.run : in.size,
                   operand.repeats};
    };
    Task task{kRowWise[static_cast<int>(in.op)],
              find(in.result),
              {find(in.operands[0]), find(in.operands[1]), find(in.operands[2])},
              in.size,
              in.index,
              in.count,
              0,
              in.op == Op::gather ? &program_.slices[in.index] : nullptr};
    if (in.is_broadcast()) {
      task.run = broadcasting(in.op);
      if (in.op != Op::reduce_sum) task.count = in.segment();
    }
    if (in.op == Op::lookup) {
      const View& view = program_.views[in.index];
      task.operands[1] = {p.arrays[view.buffer] + view.offset, view.row_stride, kMatrix, false};
      task.count = view.rows;
    }
    const Place& far = in.op == Op::store ? task.result : task.operands[0];
    task.ahead =
        far.kind == kRecord ? program_.record_width() : (p.reverse ? -p.inner : p.inner) * far.stride;
    if (descends) task.ahead = -task.ahead;
    return task;
  }

  void run_shard(const Problem& p, const Shard& shard, Team team) const {
    const Schedule& schedule = shard.schedule;
    for (int64_t step = shard.steps.begin, at = shard.packed_rows.begin; step < shard.steps.end; ++step) {
      const int64_t record = step % residuals_.records * program_.record_width();
      for (int64_t slot = shard.slots.begin, end = slot + shard.active(step); slot < end; ++slot, ++at) {
        positions_[at] = schedule.entry(step, slot).position;
        records_[at] = schedule.slot(slot).row * residuals_.row_size + record;
      }
    }
    Tile block{{}, shard.packed_rows.size(), nullptr, nullptr};
    block.first[kBlock] = shard.packed_rows.begin;
    run_section(kBefore, block, team, false);

    Tile rows = block;
    rows.first[kStep] = shard.slots.begin;
    if (backward_) rows.first[kBlock] = shard.packed_rows.end;
    for (int64_t count = 0; count < shard.steps.size(); ++count) {
      const int64_t step = backward_ ? shard.steps.end - 1 - count : shard.steps.begin + count;
      if (!(rows.rows = shard.active(step))) continue;
      rows.first[backward_ ? kNext : kState] = step % 2 * rows_ + shard.slots.begin;
      rows.first[backward_ ? kState : kNext] = (step + 1) % 2 * rows_ + shard.slots.begin;
      const auto cross_resets = [&] {
        for (int64_t slot = shard.slots.begin; p.resets && slot < shard.slots.begin + rows.rows; ++slot) {
          if (schedule.entry(step, slot).reset_follows) reset(p, step + 1, slot, schedule.slot(slot).row);
        }
      };
      if (backward_) cross_resets(), rows.first[kBlock] -= rows.rows;
      run_section(kEachStep, rows, team, step % 2);
      if (!backward_) cross_resets(), rows.first[kBlock] += rows.rows;
    }

    run_section(kAfter, block, team, false);
  }

  void run_section(Section section, const Tile& rows, Team team, bool descending) const {
    const Task* const last = tasks_.data() + sections_[section].end;
    for (const Task *begin = tasks_.data() + sections_[section].begin, *end; begin < last; begin = end) {
      // A stage is one matmul, or all the row-wise tasks between two.
      int64_t work = 0;
      for (end = begin; end < last && end->run; ++end) work += end->size * kRowWiseCost * rows.rows;
      if (end > begin) {
        team.pool.parallel_for(rows.rows, 1, std::min(team.size, threads_for(work)), [&](Part part) {
          run_tiles(begin, end, rows, part, team.first + part.index);
        });
        continue;
      }
      const Task& first = *end++;
      const View& view = program_.views[first.index];
      const GemmArgs args{first.operands[0].matrix(rows), weights_[first.index].from(0),
                          first.result.matrix(rows), first.operands[1].matrix(rows)};
      const int64_t threads =
          team.size > 1 ? std::min(team.size, gemm_threads(rows.rows, view.rows, view.columns)) : 1;
      team.pool.balanced_for(round_up(view.columns, kLanes), kColumnGrain,
                             piece_of_columns(rows.rows * view.rows), threads,
                             [args, height = rows.rows, depth = view.rows, descending](Range columns) {
                               multiply(args, height, columns, depth, descending);
                             });
    }
  }

  // Steps alternate in direction, so that each starts with the weights that the last one left in the cache.
  static void multiply(const GemmArgs& args, int64_t rows, Range columns, int64_t depth, bool descending) {
    // Pieces also keep the result in the cache from one block of the depth to the next.
    const int64_t pieces = std::max<int64_t>(ceil_div(columns.size(), 512),
                                             descending && columns.size() * depth > kL2Floats / 2 ? 4 : 1);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const Range part = columns.part(descending ? pieces - 1 - piece : piece, pieces, 8 * kLanes);
      gemm({args.lhs, args.rhs.from(0, part.begin), args.result.from(0, part.begin),
            args.addend.data ? args.addend.from(0, part.begin) : args.addend},
           rows, part.size(), depth);
    }
  }

  void run_tiles(const Task* begin, const Task* end, const Tile& all, Range rows, int64_t thread) const {
    Tile tile = all;
    tile.first[kTile] = thread * tile_rows_;
    tile.first[kSums] = thread;
    for (int64_t row = rows.begin; row < rows.end; row += tile_rows_) {
      for (const Kind kind : {kBlock, kStep, kState, kNext}) tile.first[kind] = all.first[kind] + row;
      tile.rows = std::min(tile_rows_, rows.end - row);
      tile.positions = positions_ + tile.first[kBlock];
      tile.records = records_ + tile.first[kBlock];
      for (const Task* task = begin; task < end; ++task) task->run(*task, tile);
    }
  }

  // Summing each block apart limits the rounding error.
  void collect_sums(const Problem& p, int64_t threads) const {
    for (const int64_t buffer : program_.all(kSums)) {
      for (int64_t thread = 0; buffers_[buffer].stride && thread < threads; ++thread) {
        add(p.arrays[buffer], buffers_[buffer][thread], program_.width(buffer));
        zero(buffers_[buffer][thread], program_.width(buffer));
      }
    }
  }

  const Program& program_;
  const Code& code_;
  bool backward_;
  int64_t rows_, capacity_, tile_rows_ = 1;
  Workload workload_;
  std::vector<Matrix> buffers_;
  std::vector<PackedWeights> weights_;  // for each view
  int64_t *positions_, *records_;       // for each packed row of a block
  WeightGradients gradients_;
  std::vector<Task> tasks_;
  std::array<Range, kSections> sections_;  // of the tasks
  Residuals residuals_{};
  std::unique_ptr<float[]> heap_;
};
