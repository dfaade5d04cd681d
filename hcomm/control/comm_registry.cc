#include "hcomm/control/comm_registry.h"

#include "hcomm/health/process_registry.h"

namespace hcclx::control {

void CommRegistry::Retire(uint64_t communicator) {
  constexpr size_t kMostClosed = 32;
  const auto health = open_.extract(communicator);
  if (health) closed_.push_front(health.mapped());
  if (closed_.size() > kMostClosed) closed_.pop_back();
}

CommHealth* CommRegistry::Find(uint64_t communicator) const {
  if (const auto health = open_.find(communicator); health != open_.end())
    return health->second.get();
  for (const std::shared_ptr<CommHealth>& health : closed_) {
    if (health->membership.id == communicator) return health.get();
  }
  return nullptr;
}

wire::Reply CommRegistry::Reply(const wire::Query& query) const {
  wire::Reply reply;
  if (query.everything()) {
    for (const auto& [id, health] : open_) {
      health->Sample();
      *reply.add_reports() = health->Report(query);
    }
    return reply;
  }
  ProcessWide<health::ProcessRegistry>().AddWaitInfo(device_, reply);
  if (const CommHealth* health = Find(query.communicator())) {
    *reply.add_reports() = health->Report(query);
    if (query.has_call())
      ProcessWide<health::ProcessRegistry>().FindWaitAhead(query, health->membership.rank, reply);
  }
  return reply;
}

// Every rank gets every exit report, so it is short.
wire::PeerExit CommRegistry::ExitReport() const {
  constexpr int kMostReports = 4;
  constexpr int kMostUncompared = 32;
  wire::Query query;
  query.set_up_to(UINT64_MAX);
  query.set_depth(2);
  wire::PeerExit peer_exit;
  const auto add = [&](const CommHealth& health) {
    if (peer_exit.reports_size() < (health.EndsUncompared() ? kMostUncompared : kMostReports))
      *peer_exit.add_reports() = health.Report(query);
  };
  for (const auto& [id, health] : open_) add(*health);
  for (const std::shared_ptr<CommHealth>& health : closed_) add(*health);
  wire::Reply wait_info;
  ProcessWide<health::ProcessRegistry>().AddWaitInfo(device_, wait_info);
  peer_exit.set_last_error(wait_info.last_error());
  return peer_exit;
}

}  // namespace hcclx::control
