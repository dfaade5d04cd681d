// A rank's control connections, which are made when first needed, and its list of lost ranks. Used
// on the service thread alone. Ranks are job ranks.
//
// A connection to a neighbour or to a peer of a call lasts. A protocol in which one rank talks to
// all of a large communicator uses short connections instead.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <span>

#include "hcomm/bootstrap/peer_table.h"
#include "hcomm/control/short_connections.h"
#include "hcomm/health/health.pb.h"

namespace hcclx::control {

using bootstrap::PeerTable;
using transport::FramedConnection;
using transport::Reactor;

class ControlConnections {
 public:
  using Replies = std::map<uint32_t, wire::Reply>;

  struct Handlers {
    std::function<void(uint32_t from, const wire::ControlMessage&)> on_message;
    // The rank's end has closed, or nobody listens there.
    std::function<void(const wire::PeerExit&)> on_exit;
    // This rank has no descriptor for a connection that the job needs.
    std::function<void(const absl::Status&)> on_exhausted;
  };

  static bool IsLarge(size_t ranks) { return ranks > ShortConnections::kWindow; }
  // What a deadline allows for one rank to reach this many, on a busy machine.
  static Duration TimeToReach(size_t ranks) {
    return std::chrono::milliseconds(IsLarge(ranks) ? 2 * ranks : 0);
  }

  ControlConnections(Reactor& reactor, const PeerTable& peer_table, Handlers handlers);

  void Adopt(uint32_t rank, Fd socket);
  void AdoptShort(uint32_t rank, Fd socket);

  // The oldest connection, which keeps messages in order; a new one if there is none.
  FramedConnection& Connect(uint32_t rank);

  // Sends nothing to a lost rank. A message to this rank itself arrives later, like any other.
  void Send(uint32_t rank, const wire::ControlMessage& message);
  // Likewise, as one of many messages between one rank and the others of `ranks` ranks. One to this
  // rank itself arrives after the others have left, since its program may then exit.
  void SendAmong(size_t ranks, uint32_t rank, const wire::ControlMessage& message);
  // Answers the query that on_message is handling.
  void Reply(uint32_t rank, const wire::ControlMessage& message);
  // As Send, and the rank counts as overdue until it says anything.
  void Ping(uint32_t rank);
  // Calls `done` later, when each rank has answered or cannot, or when the time is up.
  void Ask(std::span<const uint32_t> ranks, wire::Query query, Duration timeout,
           std::function<void(const Replies&)> done);
  // Likewise, but it leaves no connection behind, and fails nothing for want of a descriptor.
  void AskOnce(uint32_t rank, wire::Query query, Duration timeout,
               std::function<void(const Replies&)> done);
  // How long Ask can take if no rank answers.
  static Duration LongestAsk(size_t ranks, Duration timeout) {
    return timeout * static_cast<int64_t>(ranks / ShortConnections::kWindow + 1);
  }

  // Adds the time since the last count, up to `most`, to the silence of each overdue rank, and
  // returns their totals.
  std::map<uint32_t, Duration> CountSilence(Duration most);

  // False if it is no news.
  bool RecordExit(const wire::PeerExit& peer_exit);
  const std::map<uint32_t, wire::PeerExit>& peer_exits() const { return peer_exits_; }
  const wire::PeerExit* ExitOf(uint32_t rank) const;
  bool lost(uint32_t rank) const { return peer_exits_.contains(rank); }
  // Whether a rank is lost without having left. It may be alive, behind a firewall for one. Any
  // thread may ask.
  bool any_failed() const { return any_failed_; }

  // Sends the message on every connection, so that none closes unexplained.
  void SendEverywhere(const wire::ControlMessage& message);
  bool flushed() const;
  // From now on nothing is sent, and nothing that arrives is noticed.
  void Mute() { muted_ = true; }

 private:
  struct Connection {
    std::shared_ptr<FramedConnection> framed;
    bool heard;  // The rank knows of this connection, and would have sent its exit report on it.
    bool needed = false;  // By more than `hcclx status`, which must never fail a job.
  };
  struct PendingQuery {
    std::set<uint32_t> pending;
    Replies replies;
    std::function<void(const Replies&)> done;
  };
  struct Silence {
    Duration total{};
    Clock::time_point counted_to = Clock::now();
  };
  using Connections = std::multimap<uint32_t, Connection>;

  transport::ConnectRequest AddressOf(uint32_t rank, uint16_t purpose) const;
  void StartQuery(std::span<const uint32_t> ranks, wire::Query query, Duration timeout,
                  std::function<void(const Replies&)> done, bool on_short_connections);
  void AskOnShortConnection(uint32_t rank, const std::shared_ptr<const std::string>& frame,
                            uint64_t query, Duration timeout, bool needed);
  void HandleClose(uint32_t rank, const absl::Status& why, bool heard, bool needed);
  void Settle(uint64_t pending_query, uint32_t rank);
  FramedConnection::Handlers HandlersFor(uint32_t rank);
  Connections::iterator Find(uint32_t rank, const FramedConnection& framed);
  void Deliver(uint32_t from, const wire::ControlMessage& message);
  void Closed(uint32_t rank, const FramedConnection& framed, const absl::Status& why);
  void StopAwaiting(uint32_t rank);
  void Finish(uint64_t pending_query);

  Reactor& reactor_;
  const PeerTable& peer_table_;
  const Handlers handlers_;
  Connections connections_;  // Two for one rank if both dialled at once.
  ShortConnections short_;
  std::list<std::shared_ptr<FramedConnection>> short_callers_;
  FramedConnection* asking_ = nullptr;  // The one of those whose message is being handled.
  std::map<uint32_t, Silence> overdue_;
  std::map<uint32_t, wire::PeerExit> peer_exits_;
  std::map<uint64_t, PendingQuery> queries_;
  uint64_t last_query_ = 0;
  bool muted_ = false;
  std::atomic<bool> any_failed_{false};
};

}  // namespace hcclx::control
