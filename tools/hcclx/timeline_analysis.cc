// Aligning the clocks of a timeline, and finding who its ranks waited for.
#include <algorithm>
#include <cmath>
#include <span>
#include <tuple>

#include "base/text.h"
#include "tools/hcclx/timeline.h"

namespace hcclx {
namespace {

// Clocks that drift apart are matched anew this often.
constexpr int64_t kDriftWindow = 2'000'000'000;

// No rank leaves one of these before every rank has entered it.
bool Synchronizes(const trace::TraceRecord& record) {
  using enum Operation;
  const auto operation = static_cast<Operation>(record.operation);
  return record.kind == trace::TraceRecord::Kind::kDone &&
         (operation == kAllReduce || operation == kReduceScatter || operation == kAllGather ||
          operation == kAllToAll || operation == kBarrier);
}

// For each such call, when the last of some ranks entered it and when the first left.
struct Overlap {
  int64_t begin;
  int64_t end;
};
using Overlaps = std::map<std::tuple<uint64_t, uint64_t, uint64_t>, Overlap>;

void AddOverlaps(std::span<Timeline::Rank* const> ranks, Overlaps& overlaps) {
  for (const Timeline::Rank* rank : ranks) {
    for (const auto& [record, member, intervals] : rank->calls) {
      if (!Synchronizes(record)) continue;
      Overlap& overlap = overlaps
                             .try_emplace({member->job, member->communicator, record.sequence},
                                          Overlap{record.begin, record.end})
                             .first->second;
      overlap = {std::max(overlap.begin, record.begin), std::min(overlap.end, record.end)};
    }
  }
}

// What a call says of the offset to add to a clock: it lies within bounds, and is likely to be the
// one at which the call ends everywhere at once.
struct Offset {
  int64_t low;
  int64_t likely;
  int64_t high;

  bool fits() const { return low <= likely && likely <= high; }
  int64_t best() const { return low <= high ? std::clamp(likely, low, high) : likely; }
};

Offset Combine(std::vector<Offset> offsets) {
  const auto middle = offsets.begin() + std::ssize(offsets) / 2;
  std::ranges::nth_element(offsets, middle, {}, &Offset::likely);
  return {std::ranges::max(offsets, {}, &Offset::low).low, middle->likely,
          std::ranges::min(offsets, {}, &Offset::high).high};
}

// Offsets at some times of a clock. Empty if it shares no call with those already aligned.
std::map<int64_t, int64_t> EstimateOffsets(const Overlaps& own, const Overlaps& aligned) {
  std::vector<Offset> all;
  std::map<int64_t, std::vector<Offset>> windows;
  for (const auto& [call, ours] : own) {
    const auto found = aligned.find(call);
    if (found == aligned.end()) continue;
    const Overlap theirs = found->second;
    all.push_back({theirs.begin - ours.end, theirs.end - ours.end, theirs.end - ours.begin});
    windows[ours.end / kDriftWindow * kDriftWindow + kDriftWindow / 2].push_back(all.back());
  }
  if (all.empty()) return {};
  if (const Offset steady = Combine(all); steady.fits()) return {{0, steady.likely}};
  std::map<int64_t, int64_t> offsets;
  for (const auto& [middle, window] : windows) offsets[middle] = Combine(window).best();
  return offsets;
}

int64_t Shifted(int64_t time, const std::map<int64_t, int64_t>& offsets) {
  const auto after = offsets.upper_bound(time);
  if (after == offsets.begin()) return time + after->second;
  const auto before = std::prev(after);
  if (after == offsets.end()) return time + before->second;
  const double slope = 1.0 * (after->second - before->second) / (after->first - before->first);
  return time + before->second + std::llround(slope * (time - before->first));
}

void Shift(Timeline::Rank& rank, const std::map<int64_t, int64_t>& offsets) {
  if (rank.complete_since != Timeline::kSinceStart) {
    rank.complete_since = Shifted(rank.complete_since, offsets);
  }
  const auto shift = [&](auto& span) {
    span.begin = Shifted(span.begin, offsets);
    span.end = std::max(span.begin, Shifted(span.end, offsets));
  };
  for (Timeline::Entry& entry : rank.calls) {
    shift(entry.record);
    std::ranges::for_each(entry.intervals, shift);
  }
}

class WaitAttributor {
 public:
  explicit WaitAttributor(const Timeline& timeline) {
    // Where one rank's waits are unknown, it would be blamed for them.
    int64_t since = Timeline::kSinceStart;
    for (const auto& [number, rank] : timeline.ranks) since = std::max(since, rank.complete_since);
    for (const auto& [number, rank] : timeline.ranks) ranks_[number].waits = WaitsOf(rank, since);
  }

  CausedWaits Run() {
    for (auto& [number, rank] : ranks_) {
      rank.in_chain = true;
      for (const Timeline::Interval& wait : rank.waits) Follow(wait.peer, wait.begin, wait.end);
      rank.in_chain = false;
    }
    return caused_;
  }

 private:
  struct Rank {
    std::vector<Timeline::Interval> waits;
    bool in_chain = false;
  };

  // One at a time: of calls that wait side by side, the first to begin counts.
  static std::vector<Timeline::Interval> WaitsOf(const Timeline::Rank& rank, int64_t since) {
    std::vector<Timeline::Interval> waits;
    for (const Timeline::Entry& entry : rank.calls) {
      std::ranges::copy_if(entry.intervals, std::back_inserter(waits),
                           [](const auto& interval) { return interval.peer != trace::kNoPeer; });
    }
    std::ranges::sort(waits, {}, &Timeline::Interval::begin);
    for (Timeline::Interval& wait : waits) {
      wait.begin = std::max(wait.begin, since);
      since = std::max(since, wait.end);
    }
    std::erase_if(waits, [](const auto& wait) { return wait.begin >= wait.end; });
    return waits;
  }

  // Somebody waited for this rank from `begin` to `end`. It answers for the part in which it was
  // not waiting itself.
  void Follow(uint32_t number, int64_t begin, int64_t end) {
    Rank& rank = ranks_.at(number);
    if (std::exchange(rank.in_chain, true)) {
      caused_.mutual += end - begin;
      return;
    }
    int64_t own = end - begin;
    for (auto wait = std::ranges::upper_bound(rank.waits, begin, {}, &Timeline::Interval::end);
         wait != rank.waits.end() && wait->begin < end; ++wait) {
      const int64_t from = std::max(begin, wait->begin);
      const int64_t to = std::min(end, wait->end);
      own -= to - from;
      Follow(wait->peer, from, to);
    }
    caused_.by_rank[number] += own;
    rank.in_chain = false;
  }

  std::map<uint32_t, Rank> ranks_;
  CausedWaits caused_;
};

}  // namespace

void AlignClocks(Timeline& timeline) {
  std::vector<uint64_t> clocks;  // In the order of their first ranks.
  std::map<uint64_t, std::vector<Timeline::Rank*>> ranks_by_clock;
  for (auto& [number, rank] : timeline.ranks) {
    if (!rank.recorded) continue;
    if (!ranks_by_clock.contains(rank.clock)) clocks.push_back(rank.clock);
    ranks_by_clock[rank.clock].push_back(&rank);
  }
  if (clocks.size() < 2) return;
  Overlaps aligned;
  AddOverlaps(ranks_by_clock[clocks.front()], aligned);
  for (const uint64_t clock : std::span(clocks).subspan(1)) {
    Overlaps own;
    AddOverlaps(ranks_by_clock[clock], own);
    std::map<int64_t, int64_t> offsets = EstimateOffsets(own, aligned);
    if (offsets.empty()) {
      offsets[0] = timeline.wall_minus_clock[clock] - timeline.wall_minus_clock[clocks.front()];
      timeline.notes.push_back(absl::StrCat("No collective ties host ",
                                            Printable(ranks_by_clock[clock].front()->host),
                                            " to the others, so its time of day was trusted."));
    }
    for (Timeline::Rank* rank : ranks_by_clock[clock]) Shift(*rank, offsets);
    AddOverlaps(ranks_by_clock[clock], aligned);
  }
}

CausedWaits AttributeWaits(const Timeline& timeline) { return WaitAttributor(timeline).Run(); }

}  // namespace hcclx
