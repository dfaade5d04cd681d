// The communicators of one rank. Used on the service thread alone.
#pragma once

#include <deque>
#include <map>
#include <memory>

#include "hcomm/health/comm_health.h"

namespace hcclx::control {

using health::CommHealth;
using health::Membership;

class CommRegistry {
 public:
  explicit CommRegistry(int32_t device) : device_(device) {}

  void Add(const std::shared_ptr<CommHealth>& health) { open_[health->membership.id] = health; }
  // The latest closed communicators are kept, to answer peers that still wait. Of many earlier
  // ones it keeps a short report.
  void Retire(uint64_t communicator);

  const std::map<uint64_t, std::shared_ptr<CommHealth>>& open() const { return open_; }
  CommHealth* Find(uint64_t communicator) const;
  bool IsClosed(uint64_t communicator) const;

  wire::Reply Reply(const wire::Query& query) const;
  // This rank's exit report, without its rank and kind.
  wire::PeerExit ExitReport() const;

 private:
  const wire::Report* LastReportOf(uint64_t communicator) const;

  const int32_t device_;
  std::map<uint64_t, std::shared_ptr<CommHealth>> open_;
  // Latest first.
  std::deque<std::shared_ptr<CommHealth>> closed_;
  std::deque<wire::Report> last_reports_;
};

}  // namespace hcclx::control
