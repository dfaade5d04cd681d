// Who a rank is and where it meets the others, from a rank table or from a launcher's variables.
#pragma once

#include <cstdint>
#include <string>

#include "base/status.h"
#include "hcomm/bootstrap/job_id.h"
#include "hcomm/bootstrap/rank_table.h"
#include "hcomm/config/settings.h"

namespace hcclx::bootstrap {

using config::Settings;

struct RendezvousSpec {
  // As `rank`, leaves the numbering to the rendezvous.
  static constexpr uint32_t kAnyRank = ~uint32_t{0};

  uint32_t rank = 0;
  uint32_t size = 0;
  // Ranks share memory only if this is equal and they really are on one host.
  std::string server;
  // Equal on all ranks of a job and, as far as can be told, different between jobs.
  std::string job;
  // Where rank 0 listens: an IP literal or a host name. Empty if all ranks are on this host.
  std::string host;
  uint16_t port = 0;
  bool hosts = false;  // With kAnyRank: this is the one rank that listens.
  JobIds job_ids;
  // The addresses of all the job's hosts, and this rank's among them. Empty unless all are known.
  std::vector<std::string> host_ips;
  std::string own_ip;
};

// Uses no network, so `host` may turn out not to resolve, or not to be rank 0's own.
absl::StatusOr<RendezvousSpec> RendezvousFromTable(const RankTable& table, uint32_t rank,
                                                   const Settings& settings);

struct Launch {
  RendezvousSpec rendezvous;
  uint32_t local_rank = 0;  // May exceed the number of devices.
};

// Reads the variables of hcclx run, mpirun, srun or torchrun; the innermost if they are nested.
absl::StatusOr<Launch> LaunchFromEnvironment(const Settings& settings);

// Whether one of those launchers started this process as a rank.
bool UnderLauncher();

}  // namespace hcclx::bootstrap
