#include "hcomm/bootstrap/member.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "base/cpu_quota.h"
#include "base/text.h"
#include "hcomm/bootstrap/identity.h"
#include "hcomm/context/context.h"

namespace hcclx::bootstrap {
namespace {

void CountRanksPerCore(const wire::PeerTable& heard, PeerTable& peer_table) {
  struct Load {
    cpu_set_t cpus{};
    int ranks = 0;
  };
  std::map<std::string, Load> machines;
  std::map<std::pair<std::string, uint64_t>, int> ranks_in_group;
  for (const wire::Member& member : heard.members()) {
    cpu_set_t cpus{};
    std::memcpy(&cpus, member.cpus().data(), std::min(member.cpus().size(), sizeof(cpus)));
    Load& load = machines[member.machine_id()];
    CPU_OR(&load.cpus, &load.cpus, &cpus);
    ++load.ranks;
    ++ranks_in_group[{member.machine_id(), member.cpu_group()}];
  }
  for (int rank = 0; rank < heard.members_size(); ++rank) {
    const wire::Member& member = heard.members(rank);
    const Load& load = machines[member.machine_id()];
    // No core at all means a machine too large for cpu_set_t.
    const int cores = CPU_COUNT(&load.cpus);
    double ranks_per_core = cores == 0 ? 1 : static_cast<double>(load.ranks) / cores;
    if (member.cpu_quota() > 0) {
      const int sharing = ranks_in_group[{member.machine_id(), member.cpu_group()}];
      ranks_per_core = std::max(ranks_per_core, sharing / member.cpu_quota());
    }
    peer_table.most_ranks_per_core = std::max(peer_table.most_ranks_per_core, ranks_per_core);
    if (rank == static_cast<int>(peer_table.rank))
      peer_table.oversubscribed_here = ranks_per_core > 1;
  }
}

}  // namespace

std::string DescribeRank(uint32_t rank, absl::string_view host_name, uint32_t pid) {
  return absl::StrCat("rank ", rank, " (host ", host_name, ", pid ", pid, ")");
}

wire::Member DescribeProcess(const config::Settings& settings, const std::string& from_ip) {
  wire::Member member;
  member.set_host_name(HostName());
  // Machines that were restored from one snapshot differ only in their addresses.
  member.set_host_id(absl::StrCat(HostId(), "/", IsLoopback(from_ip) ? "" : from_ip));
  member.set_machine_id(MachineId());
  member.set_pid(getpid());
  member.set_process(ProcessId());
  cpu_set_t cpus{};
  sched_getaffinity(0, sizeof(cpus), &cpus);
  member.set_cpus(&cpus, sizeof(cpus));
  // The zeros would be a third of the peer table.
  member.mutable_cpus()->erase(member.cpus().find_last_not_of('\0') + 1);
  member.set_buffer_bytes(settings.buffer_bytes);
  member.set_transport(settings.transport);
  if (const std::optional<CpuQuota> quota = ReadCpuQuota()) {
    member.set_cpu_quota(quota->cores);
    member.set_cpu_group(quota->group);
  }
  member.set_on_gpu(context::DevicesAreGpus());
  return member;
}

transport::Endpoint EndpointOf(const wire::Member& member, const std::string& server_ip) {
  return {.server = member.server(),
          .host_id = member.host_id(),
          .process = member.process(),
          .local = {.local_name = member.local_name()},
          .network = {.ip = member.ip().empty() ? server_ip : member.ip(),
                      .port = static_cast<uint16_t>(member.port())}};
}

PeerTable ReadPeerTable(const wire::PeerTable& heard, uint32_t rank, const std::string& server_ip) {
  PeerTable peer_table = {.job = heard.job(),
                          .rank = rank,
                          .buffer_bytes = UINT64_MAX,
                          .round_trip = std::chrono::microseconds(heard.round_trip_us())};
  peer_table.members.reserve(heard.members_size());
  for (const wire::Member& member : heard.members()) {
    transport::Endpoint endpoint = EndpointOf(member, server_ip);
    endpoint.rank = peer_table.members.size();
    peer_table.members.push_back(
        {std::move(endpoint), member.host_name(), member.pid(), member.device()});
    peer_table.buffer_bytes = std::min(peer_table.buffer_bytes, member.buffer_bytes());
  }
  CountRanksPerCore(heard, peer_table);
  return peer_table;
}

}  // namespace hcclx::bootstrap
