// The phrases that diagnoses and `hcclx status` share.
#pragma once

#include <span>
#include <string>

#include "base/clock.h"
#include "hcomm/bootstrap/peer_table.h"
#include "hcomm/health/health.pb.h"
#include "hcomm/types/call.h"

namespace hcclx::health {

wire::CallRecord ToRecord(const Call& call);
Call ToCall(const wire::CallRecord& record);

inline std::span<const uint32_t> SpanOf(const google::protobuf::RepeatedField<uint32_t>& ranks) {
  return {ranks.data(), static_cast<size_t>(ranks.size())};
}

inline constexpr size_t kMostRanksNamed = 8;

// The members of one communicator.
struct RankNamer {
  const bootstrap::PeerTable& peer_table;
  std::span<const uint32_t> job_ranks;

  // "rank 1 (host a, pid 41)", with its rank in the job if that differs.
  std::string Name(uint32_t rank) const;
  // The first few, and how many more there are, counting `unlisted` others.
  std::string Names(std::span<const uint32_t> ranks, size_t unlisted = 0) const;
};

// "1.5 s" or "38 s".
std::string InSeconds(double seconds);
inline std::string InSeconds(Duration duration) { return InSeconds(Seconds(duration)); }

// What follows a rank's name, such as "died".
std::string DescribeExit(const wire::PeerExit& peer_exit);

// "its last call was allreduce 9 (10 fp32, sum)".
std::string LastCall(const wire::Report& report);

// A chain of waits, through to its cause. Empty if nothing is known yet.
std::string DescribeWait(const wire::Wait& wait);

const wire::Report* FindReport(const google::protobuf::RepeatedPtrField<wire::Report>& reports,
                               uint64_t communicator);

}  // namespace hcclx::health
