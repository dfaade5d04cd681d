#pragma once

#include <string>
#include <vector>

#include "hcomm/bootstrap/job_id.h"
#include "hcomm/bootstrap/peer_table.h"
#include "hcomm/config/settings.h"

namespace hcclx::bootstrap {

struct JoinRequest {
  std::vector<transport::Address> addresses;  // Of the server; tried in turn.
  transport::Secret secret{};
  // The address to offer if the server is reached over a Unix socket.
  std::string local_ip;
  // The server's host name led to loopback, which other hosts cannot use. Then this rank listens on
  // every address, and is called on the one through which the caller reached the server.
  bool beside_server = false;
  // Otherwise it may not have started yet, and is worth calling again.
  bool server_is_running = false;

  uint32_t rank = 0;
  uint32_t size = 0;
  int32_t device = 0;
  std::string server_label;
  JobIds job_ids;
  std::string source_ip;  // To call from, if set.
  std::string lock_name;  // Of the Unix socket that only one process with this rank can hold.
  JoinOptions options;
  Clock::time_point since = Clock::now();
};

// The wildcard of the family that `ip` belongs to.
const char* EveryAddress(absl::string_view ip);

absl::StatusOr<BootstrapResult> JoinRendezvous(const JoinRequest& request,
                                               const config::Settings& settings);

}  // namespace hcclx::bootstrap
