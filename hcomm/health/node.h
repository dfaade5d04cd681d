// A rank's presence in its job: the thread and sockets that all its communicators share.
#pragma once

#include <cstdint>
#include <memory>

#include "base/settings.h"
#include "hcomm/bootstrap/roster.h"

namespace hcclx {

class Staff;

// The last reference may be dropped on any thread but the node's own.
class Node {
 public:
  // Serves the seat's listeners.
  static absl::StatusOr<std::shared_ptr<Node>> Start(Seat seat, const Settings& settings);

  explicit Node(std::unique_ptr<Staff> staff);
  // Says goodbye, so that the peers do not take this rank for dead.
  ~Node();

  const Roster& roster() const;
  LinkConnector& link_connector();

  Staff& staff() { return *staff_; }
  // True in a forked child, which has neither the node's thread nor its sockets.
  bool inherited() const;

 private:
  std::unique_ptr<Staff> staff_;
  const uint32_t generation_;
};

}  // namespace hcclx
