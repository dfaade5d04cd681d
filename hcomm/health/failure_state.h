// Which members of a communicator have gone, and why it has failed. Plain data, with no lock.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "hcomm/health/describe.h"

namespace hcclx::health {

struct ExitRecord {
  uint32_t rank;
  wire::PeerExit peer_exit;
  Clock::time_point at;  // When this rank learnt of it.
};

struct FailureState {
  void RecordExit(uint32_t rank, const wire::PeerExit& peer_exit, Clock::time_point now);
  const ExitRecord* ExitOf(uint32_t rank) const;
  // The first that died or fell silent. One that left is no fault until a call needs it: that is
  // how every job ends.
  const ExitRecord* FirstFailedPeer() const;
  // `exited` is one of `exits`. The text starts from the first failed peer, if that went earlier.
  std::string Explain(const ExitRecord& exited) const;

  RankNamer namer;
  uint64_t communicator;
  std::vector<ExitRecord> exits;  // In the order learnt.
  std::optional<wire::CommFailure> failure;
  Clock::time_point failed_at;
  absl::Status own_cause;  // Replaces the failure's wording, which is meant for the others.
  std::optional<Call> failed_call;
};

}  // namespace hcclx::health
