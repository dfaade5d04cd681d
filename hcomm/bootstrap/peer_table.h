// The ranks of a job, as the rendezvous found them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "transport/link_connector.h"

namespace hcclx::bootstrap {

struct Member {
  transport::Endpoint endpoint;
  std::string host_name;
  uint32_t pid = 0;
  int32_t device = 0;
};

// "rank 2 (host a, pid 41)". In a sub-communicator `rank` differs from the rank in the job.
std::string DescribeRank(uint32_t rank, absl::string_view host_name, uint32_t pid);

struct PeerTable {
  uint64_t job = 0;
  transport::Secret secret{};
  uint32_t rank = 0;
  std::vector<Member> members;
  uint64_t buffer_bytes = 0;         // The smallest that any rank allows.
  double most_ranks_per_core = 1;    // On any machine.
  bool oversubscribed_here = false;  // Ranks outnumber the cores of this machine.
  Duration round_trip{};             // Between hosts, as the rendezvous saw it. Zero on one host.

  const Member& self() const { return members[rank]; }
};

// This process's rank in each of the running jobs whose service a new communicator may use.
using RunningJobs = std::map<uint64_t, uint32_t>;

struct JoinOptions {
  RunningJobs running_jobs;
  // Optional, and called often during the wait. An error ends the rendezvous for all ranks.
  std::function<absl::Status()> check;
};

// A rank's place in the job, with the sockets on which the others will call it.
struct BootstrapResult {
  PeerTable peer_table;
  Fd local_listener;
  Fd network_listener;  // Empty if no rank needs TCP.
  Fd rank_lock;         // Where a second process with this rank calls. Empty with root info.
  // If not empty, the ranks need no job of their own: these are their ranks in `running_job`.
  std::vector<uint32_t> running_ranks;
  uint64_t running_job = 0;
};

}  // namespace hcclx::bootstrap
