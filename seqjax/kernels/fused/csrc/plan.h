// How a pass is cut into blocks of steps, and how a block is sharded across threads.

// The GEMMs for input projections and weight gradients take up to this many packed rows at once.
inline int64_t block_capacity(const Sizes& s) {
  return std::min(s.rows() * s.steps, std::max<int64_t>(s.rows(), 256));
}

// Units are split across threads in multiples of this: whole cache lines, and tiles wide enough to run at
// full speed.
constexpr int64_t kUnitGrain = std::max<int64_t>(16, 2 * kLanes);

// The size of a core's L2 cache. Processors with AVX-512 have at least a megabyte, and others about half.
constexpr int64_t kL2Floats = kLanes == 16 ? 256 * 1024 : 128 * 1024;

// The threads for a shard's per-block GEMMs, and for each of its steps.
struct ThreadCounts {
  int64_t per_block, per_step;
};

// Calls `run(shard, threads)` on shards that make up the block of `steps`.
//
// Split by rows (data parallel), threads need no barrier, but each reads all the weights at every step.
// Split by units (tensor parallel), each reads only its own weights, but every step ends in a barrier.
template <class Run>
void for_each_shard(const Schedule& schedule, Range steps, GateLayout layout, ThreadPool& pool,
                    const Run& run) {
  const int64_t rows = schedule.active(steps.begin), weights = layout.hidden * layout.width();
  // With fewer rows than this, a step is bound by the bandwidth for its weights.
  const int64_t step_cost = weights * std::max<int64_t>(rows, 2);
  const int64_t unit_threads = std::clamp<int64_t>(
      step_cost / (kL2Floats / 2), 1, std::min(pool.size(), ceil_div(layout.hidden, kUnitGrain)));
  const int64_t min_rows_per_thread = weights <= kL2Floats / 2 ? 4 : weights <= kL2Floats ? 8 : 24;
  if (rows < min_rows_per_thread * pool.size() && unit_threads >= std::min(rows, pool.size())) {
    return run(Shard{schedule, steps, {0, rows}}, ThreadCounts{pool.size(), unit_threads});
  }
  pool.parallel_for(rows, 1, pool.size(), [&](Range slots) {
    // A very large batch is cut into shards whose gates stay in the cache.
    const int64_t shards = ceil_div(slots.size(), 128);
    for (int64_t shard = 0; shard < shards; ++shard)
      run(Shard{schedule, steps, slots.part(shard, shards)}, ThreadCounts{1, 1});
  });
}

// What the forward pass saves for the backward pass: a record for each step, or each chunk, of each row.
struct Residuals {
  float* data;
  int64_t records, record_size;
  int64_t first = 0;

  int64_t row_size() const { return Workspace::padded_stride(records * record_size); }
  float* at(int64_t row, int64_t record) const {
    return data + row * row_size() + (record - first) * record_size;
  }
};

// A step's record is the state before it, then what the cell saves. A chunk's checkpoint is its first state.
template <class Cell>
Residuals step_residuals(const Sizes& s, float* data) {
  return {data, s.chunk ? s.chunk : s.steps, (Cell::kStates + Cell::kSaved) * round_up(s.hidden, kLanes)};
}

template <class Cell>
Residuals chunk_checkpoints(const Sizes& s, float* data) {
  return {data, ceil_div(s.steps, s.chunk), Cell::kStates * round_up(s.hidden, kLanes)};
}

inline Range steps_of_chunk(const Sizes& s, const Schedule& schedule, int64_t chunk) {
  return {chunk * s.chunk, std::min(schedule.steps(), (chunk + 1) * s.chunk)};
}

inline void zero_padded_steps(const Problem& p, float* sequences, int64_t width, ThreadPool& pool) {
  if (!p.mask || !sequences) return;
  pool.parallel_for(p.rows() * p.steps, 1, pool.size(), [&](Range positions) {
    for (int64_t at = positions.begin; at < positions.end; ++at) {
      if (!p.mask[at]) zero(sequences + at * width, width);
    }
  });
}
