// The order of work. Masks, resets, direction and axis order end here.
//
// Rows are independent, so each skips its padding: step k of the schedule is every row's k-th real step in
// the direction of travel. Rows are put in slots, longest first, so those active at any step are the first
// few.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "problem.h"

namespace seqjax {

class Schedule {
 public:
  struct Slot {
    int64_t row, length;
    bool starts_cleared;  // a reset comes before the first real step
  };
  struct Entry {
    int64_t position : 63;  // of the step in the sequences
    uint64_t cleared : 1;   // a reset comes between this step and the next real one, or the end
  };

  explicit Schedule(const Problem& p) : slots_(p.rows()) {
    const auto position = [&](int64_t row, int64_t time) {
      return (row / p.inner * p.steps + time) * p.inner + row % p.inner;
    };
    for (int64_t row = 0; row < p.rows(); ++row) {
      int64_t length = p.mask ? 0 : p.steps;
      for (int64_t t = 0, at = position(row, 0); p.mask && t < p.steps; ++t, at += p.inner)
        length += p.mask[at];
      slots_[row] = {row, length, false};
    }
    std::stable_sort(slots_.begin(), slots_.end(),
                     [](const Slot& a, const Slot& b) { return a.length > b.length; });
    starts_.push_back(0);
    for (int64_t step = 0, active = p.rows(); active && step < slots_[0].length; ++step) {
      while (slots_[active - 1].length <= step) --active;
      starts_.push_back(starts_.back() + active);
    }
    entries_.resize(starts_.back());

    for (int64_t index = 0; index < p.rows(); ++index) {
      Slot& slot = slots_[index];
      int64_t step = 0, at = position(slot.row, p.reverse ? p.steps - 1 : 0);
      const auto cross_boundary = [&] {
        if (!p.resets || !p.resets[at]) return;
        if (step) entries_[starts_[step - 1] + index].cleared = true;
        slot.starts_cleared |= !step;
      };
      for (int64_t t = 0; t < p.steps; ++t, at += p.reverse ? -p.inner : p.inner) {
        if (!p.reverse) cross_boundary();
        if (!p.mask || p.mask[at]) entries_[starts_[step++] + index] = {at, false};
        if (p.reverse) cross_boundary();
      }
    }
  }

  int64_t steps() const { return static_cast<int64_t>(starts_.size()) - 1; }
  int64_t active(int64_t step) const { return starts_[step + 1] - starts_[step]; }
  const Slot& slot(int64_t index) const { return slots_[index]; }
  const Entry& entry(int64_t step, int64_t slot) const { return entries_[starts_[step] + slot]; }

  // The real steps that the first `slots` slots take in `steps`.
  int64_t count(Range steps, int64_t slots) const {
    int64_t total = 0;
    for (int64_t step = steps.begin; step < steps.end; ++step) total += std::min(active(step), slots);
    return total;
  }

  // Cuts `steps` into blocks of nearly equal size, each with at most `capacity` real steps of rows.
  std::vector<Range> blocks(Range steps, int64_t capacity) const {
    std::vector<Range> result;
    for (int64_t begin = steps.begin; begin < steps.end; begin = result.back().end) {
      const int64_t left = starts_[steps.end] - starts_[begin],
                    share = divide_up(left, divide_up(left, capacity));
      int64_t end = begin + 1;
      while (starts_[end] - starts_[begin] < share && starts_[end + 1] - starts_[begin] <= capacity) ++end;
      result.push_back({begin, end});
    }
    return result;
  }

 private:
  std::vector<Slot> slots_;
  std::vector<int64_t> starts_;
  std::vector<Entry> entries_;
};

// Some slots over a block of steps. Its real steps have consecutive lines in the block's buffers.
struct Strand {
  const Schedule& schedule;
  Range steps, slots;
  Range lines{schedule.count(steps, slots.begin), schedule.count(steps, slots.end)};

  int64_t active(int64_t step) const {
    return std::clamp(schedule.active(step), slots.begin, slots.end) - slots.begin;
  }

  // Calls `visit(line, position)` for each of `some` lines, which are counted from the strand's first.
  template <class Visit>
  void for_each_line(Range some, const Visit& visit) const {
    for (int64_t step = steps.begin, first = 0; step < steps.end; first += active(step++)) {
      const int64_t end = std::min(active(step), some.end - first);
      for (int64_t i = std::max<int64_t>(0, some.begin - first); i < end; ++i) {
        visit(lines.begin + first + i, schedule.entry(step, slots.begin + i).position);
      }
    }
  }
};

}  // namespace seqjax
