// How a pass is cut into blocks of steps, and how threads share a block.

// Products with the input weights, and weight gradients, are made for this many real steps of rows at once.
inline int64_t block_capacity(const Sizes& s) {
  return std::min(s.rows() * s.steps, std::max<int64_t>(s.rows(), 256));
}

// Threads share units in multiples of this: whole cache lines, and tiles wide enough to run at full speed.
constexpr int64_t kShare = std::max<int64_t>(16, 2 * kLanes);

// What a core's own cache holds. Processors with AVX-512 have at least a megabyte, and others about half.
constexpr int64_t kCachedFloats = kLanes == 16 ? 256 * 1024 : 128 * 1024;

// Into how many parts a strand's work is split.
struct Crew {
  int64_t for_blocks, for_steps;
};

// Calls `run(strand, crew)` on strands that make up the block of `steps`.
//
// Threads that each take some rows never wait for each other, but each reads all the weights at every step.
// Threads that each take some units read only their own weights, but meet after every step.
template <class Run>
void share_block(const Schedule& schedule, Range steps, GateLayout layout, Team& team, const Run& run) {
  const int64_t rows = schedule.active(steps.begin), weights = layout.hidden * layout.width();
  // With fewer rows than this, a step takes as long as reading its weights does.
  const int64_t step_cost = weights * std::max<int64_t>(rows, 2);
  const int64_t by_units = std::clamp<int64_t>(step_cost / (kCachedFloats / 2), 1,
                                               std::min(team.size(), divide_up(layout.hidden, kShare)));
  const int64_t enough_rows = weights <= kCachedFloats / 2 ? 4 : weights <= kCachedFloats ? 8 : 24;
  if (rows < enough_rows * team.size() && by_units >= std::min(rows, team.size())) {
    return run(Strand{schedule, steps, {0, rows}}, Crew{team.size(), by_units});
  }
  team.split(rows, 1, team.size(), [&](Range slots) {
    // A very large batch is taken in pieces whose gates stay in the cache.
    const int64_t pieces = divide_up(slots.size(), 128);
    for (int64_t piece = 0; piece < pieces; ++piece)
      run(Strand{schedule, steps, slots.part(piece, pieces)}, Crew{1, 1});
  });
}

// What the forward pass keeps for the backward pass: a record for each step, or each chunk, of each row.
struct History {
  float* data;
  int64_t records, record_size;
  int64_t first = 0;

  int64_t row_size() const { return Workspace::spread(records * record_size); }
  float* at(int64_t row, int64_t record) const {
    return data + row * row_size() + (record - first) * record_size;
  }
};

// A step's record is the state before it, then whatever the cell saves. A chunk's is the state before it.
template <class Cell>
History step_history(const Sizes& s, float* data) {
  return {data, s.chunk ? s.chunk : s.steps, (Cell::kStates + Cell::kSaved) * round_up(s.hidden, kLanes)};
}

template <class Cell>
History chunk_history(const Sizes& s, float* data) {
  return {data, divide_up(s.steps, s.chunk), Cell::kStates * round_up(s.hidden, kLanes)};
}

inline Range steps_of_chunk(const Sizes& s, const Schedule& schedule, int64_t chunk) {
  return {chunk * s.chunk, std::min(schedule.steps(), (chunk + 1) * s.chunk)};
}

inline void zero_padded_steps(const Problem& p, float* sequences, int64_t width, Team& team) {
  if (!p.mask || !sequences) return;
  team.split(p.rows() * p.steps, 1, team.size(), [&](Range positions) {
    for (int64_t at = positions.begin; at < positions.end; ++at) {
      if (!p.mask[at]) zero(sequences + at * width, width);
    }
  });
}
