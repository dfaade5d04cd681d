#include "hcomm/control/comm_registry.h"

#include <algorithm>

#include "hcomm/health/process_registry.h"

namespace hcclx::control {
namespace {

wire::Report ShortReportOf(const CommHealth& health) {
  wire::Query query;
  query.set_up_to(UINT64_MAX);
  query.set_depth(2);
  return health.Report(query);
}

}  // namespace

void CommRegistry::Retire(uint64_t communicator) {
  constexpr size_t kMostClosed = 32;
  constexpr size_t kMostLastReports = 4096;
  const auto health = open_.extract(communicator);
  if (health) closed_.push_front(health.mapped());
  if (closed_.size() <= kMostClosed) return;
  last_reports_.push_front(ShortReportOf(*closed_.back()));
  closed_.pop_back();
  if (last_reports_.size() > kMostLastReports) last_reports_.pop_back();
}

const wire::Report* CommRegistry::LastReportOf(uint64_t communicator) const {
  const auto report = std::ranges::find(last_reports_, communicator, &wire::Report::communicator);
  return report == last_reports_.end() ? nullptr : &*report;
}

bool CommRegistry::IsClosed(uint64_t communicator) const {
  const CommHealth* health = Find(communicator);
  return health == nullptr ? LastReportOf(communicator) != nullptr : health->closed();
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
  } else if (const wire::Report* last = LastReportOf(query.communicator())) {
    *reply.add_reports() = *last;
  }
  return reply;
}

// Every rank gets every exit report, so it is short.
wire::PeerExit CommRegistry::ExitReport() const {
  constexpr int kMostReports = 4;
  constexpr int kMostNeeded = 32;
  wire::PeerExit peer_exit;
  const auto add = [&](const CommHealth& health) {
    const bool needed = health.EndsUncompared() || health.barrier_release != 0;
    if (peer_exit.reports_size() < (needed ? kMostNeeded : kMostReports))
      *peer_exit.add_reports() = ShortReportOf(health);
  };
  for (const auto& [id, health] : open_) add(*health);
  for (const std::shared_ptr<CommHealth>& health : closed_) add(*health);
  wire::Reply wait_info;
  ProcessWide<health::ProcessRegistry>().AddWaitInfo(device_, wait_info);
  peer_exit.set_last_error(wait_info.last_error());
  return peer_exit;
}

}  // namespace hcclx::control
