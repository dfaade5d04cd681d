// What the ranks of one run did, read from their trace files.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "base/status.h"
#include "hcomm/trace/format.h"
#include "hcomm/types/call.h"

namespace hcclx {

struct Timeline {
  static constexpr int64_t kSinceStart = std::numeric_limits<int64_t>::min();

  struct Interval {
    int64_t begin;
    int64_t end;
    uint32_t peer;  // A key of `ranks`, or kNoPeer.
    bool away;      // Otherwise a wait.
  };

  struct Entry {
    trace::TraceRecord record;  // Its peer is a key of `ranks`, or kNoPeer.
    const trace::TraceMember* member;
    std::vector<Interval> intervals;  // In order, and within the call.

    Call call() const;
    int64_t away() const;
    int64_t waiting() const;
  };

  struct Rank {
    bool recorded = false;  // False if no file of it was found.
    std::string host;
    uint32_t pid = 0;
    uint64_t clock = 0;
    int64_t complete_since = kSinceStart;  // Its earlier records were overwritten.
    std::vector<const trace::TraceMember*> members;
    std::vector<Entry> calls;  // By their beginnings.
  };

  // By rank in the run's largest job. Ranks that belong to other jobs alone come after those.
  std::map<uint32_t, Rank> ranks;
  std::map<uint64_t, int64_t> wall_minus_clock;
  std::vector<std::string> notes;
  std::deque<trace::TraceMember> members;
};

std::string NameOf(const trace::TraceMember& member);

// Reads the newest run among these files and directories. Times are those of each rank's clock.
absl::StatusOr<Timeline> ReadTimeline(const std::vector<std::string>& inputs);

// Puts all ranks on one clock.
void AlignClocks(Timeline& timeline);

// Nanoseconds of the recorded waits, each passed along the chain of waiting ranks to its end.
struct CausedWaits {
  std::map<uint32_t, int64_t> by_rank;
  int64_t mutual = 0;  // The chain was a circle.
};
CausedWaits AttributeWaits(const Timeline& timeline);

}  // namespace hcclx
