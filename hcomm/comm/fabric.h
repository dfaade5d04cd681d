// The links, plans and executors of one rank of a communicator. Its queued calls share it, so it
// can outlive the handle.
#pragma once

#include <array>
#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "hcomm/comm/mailbox.h"
#include "hcomm/comm/planner.h"
#include "hcomm/executor/executor.h"
#include "hcomm/health/ledger.h"
#include "transport/transport.h"

namespace hcclx {

// The collectives of one lane take turns in the order of their calls, whatever their streams.
struct Track {
  Track(Planner::Site site, const GpuSteps* gpu) : planner(std::move(site)), executor(gpu) {}

  Planner planner;
  uint64_t tickets = 0;
  std::atomic<uint64_t> turn{0};
  Executor executor;  // Belongs to the call whose turn it is.
};

// The communicator's lock guards all that is not in a running call's hands.
class Fabric {
 public:
  static absl::StatusOr<std::shared_ptr<Fabric>> Create(std::shared_ptr<Node> node,
                                                        Membership membership,
                                                        const Settings& settings, Gpu* gpu);

  Fabric(std::shared_ptr<Ledger> ledger, std::vector<const Transport*> transports,
         const Settings& settings, Gpu* gpu);
  ~Fabric();
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;

  const std::shared_ptr<Ledger>& ledger() const { return ledger_; }
  Track& collectives() { return collectives_; }
  Track& barriers() { return barriers_; }
  Mailbox& MailboxOf(uint32_t peer) {
    Mailbox* mailbox = mailboxes_[peer].load(std::memory_order_acquire);
    return mailbox != nullptr ? *mailbox : OpenMailbox(peer);
  }
  void DropUnmatchedReceives() { mailbox_limits_.drop_unmatched = true; }

  uint64_t PayloadSentOver(absl::string_view transport) const;
  // Grows whenever data moves.
  uint64_t Activity() const;

 private:
  Planner::Site SiteOf(Lane lane, const Settings& settings);
  size_t SlotBytes(Lane lane) const;
  Link& LinkTo(Lane lane, uint32_t peer);
  Mailbox& OpenMailbox(uint32_t peer);

  const std::shared_ptr<Ledger> ledger_;
  const std::vector<const Transport*> transports_;  // By peer.
  const std::unique_ptr<const GpuSteps> gpu_;       // Null on the host.
  std::optional<Backoff::Crowding> crowding_;
  const uint64_t buffer_bytes_;
  // For these two, which the node's thread adds to when it drains a mailbox.
  mutable std::recursive_mutex mutex_;
  std::map<std::pair<Lane, uint32_t>, std::unique_ptr<Link>> links_;
  std::list<Mailbox> open_mailboxes_;
  std::vector<std::atomic<Mailbox*>> mailboxes_;  // By peer.
  MailboxLimits mailbox_limits_;
  Track collectives_;
  Track barriers_;
};

}  // namespace hcclx
