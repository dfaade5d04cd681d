#include "hcomm/control/control_connections.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace hcclx::control {
namespace {

bool IsNeeded(const wire::ControlMessage& message) {
  return !message.query().everything() && !message.query().has_close_socket();
}

}  // namespace

ControlConnections::ControlConnections(Reactor& reactor, const PeerTable& peer_table,
                                       Handlers handlers)
    : reactor_(reactor),
      peer_table_(peer_table),
      handlers_(std::move(handlers)),
      short_(reactor,
             {.address =
                  [this](uint32_t rank) { return AddressOf(rank, transport::Hello::kOneMessage); },
              .unreachable = [this](uint32_t rank) { return muted_ || lost(rank); },
              .on_late =
                  [this](uint32_t rank) {
                    if (!lost(rank)) overdue_.try_emplace(rank);
                  }}) {}

void ControlConnections::AdoptShort(uint32_t rank, Fd socket) {
  const auto on_frame = [this, rank](FramedConnection& caller, const std::string& frame) {
    wire::ControlMessage message;
    if (muted_ || !message.ParseFromString(frame)) return;
    asking_ = &caller;
    const absl::Cleanup handled = [this] { asking_ = nullptr; };
    Deliver(rank, message);
    if (!message.has_query()) short_callers_.remove(caller.shared_from_this());
  };
  short_callers_.push_back(FramedConnection::Adopt(
      reactor_, std::move(socket),
      {.on_frame = on_frame, .on_close = [this](FramedConnection& caller, const absl::Status&) {
         short_callers_.remove(caller.shared_from_this());
       }}));
}

void ControlConnections::Adopt(uint32_t rank, Fd socket) {
  connections_.emplace(
      rank,
      Connection{FramedConnection::Adopt(reactor_, std::move(socket), HandlersFor(rank)), true});
}

FramedConnection::Handlers ControlConnections::HandlersFor(uint32_t rank) {
  return {.on_frame =
              [this, rank](FramedConnection& framed, const std::string& frame) {
                wire::ControlMessage message;
                if (muted_ || frame.empty() || !message.ParseFromString(frame)) return;
                Find(rank, framed)->second.heard = true;
                Deliver(rank, message);
              },
          .on_close = [this, rank](FramedConnection& framed,
                                   const absl::Status& why) { Closed(rank, framed, why); }};
}

ControlConnections::Connections::iterator ControlConnections::Find(uint32_t rank,
                                                                   const FramedConnection& framed) {
  const auto [first, last] = connections_.equal_range(rank);
  return std::find_if(first, last,
                      [&](const auto& entry) { return entry.second.framed.get() == &framed; });
}

transport::ConnectRequest ControlConnections::AddressOf(uint32_t rank, uint16_t purpose) const {
  const transport::Endpoint& peer = peer_table_.members[rank].endpoint;
  return {peer.host_id == peer_table_.self().endpoint.host_id ? peer.local : peer.network,
          {.purpose = purpose, .from = peer_table_.rank},
          peer_table_.secret};
}

FramedConnection& ControlConnections::Connect(uint32_t rank) {
  const auto known = connections_.lower_bound(rank);
  if (known != connections_.end() && known->first == rank) return *known->second.framed;
  const auto framed = FramedConnection::Dial(reactor_, AddressOf(rank, transport::Hello::kControl),
                                             HandlersFor(rank));
  connections_.emplace(rank, Connection{framed, false});
  return *framed;
}

void ControlConnections::Send(uint32_t rank, const wire::ControlMessage& message) {
  if (rank == peer_table_.rank)
    return reactor_.Post([this, rank, message] { Deliver(rank, message); });
  if (muted_ || lost(rank)) return;
  FramedConnection& framed = Connect(rank);
  Find(rank, framed)->second.needed |= IsNeeded(message);
  framed.Send(message.SerializeAsString());
}

void ControlConnections::SendAmong(size_t ranks, uint32_t rank,
                                   const wire::ControlMessage& message) {
  if (!IsLarge(ranks)) return Send(rank, message);
  if (rank == peer_table_.rank)
    return short_.WhenIdle([this, rank, message] { Deliver(rank, message); });
  short_.Send({.rank = rank,
               .frame = std::make_shared<std::string>(message.SerializeAsString()),
               .done = [this, rank](const std::string& /*reply*/, const absl::Status& why) {
                 if (!why.ok()) HandleClose(rank, why, /*heard=*/false, /*needed=*/true);
               }});
}

void ControlConnections::Reply(uint32_t rank, const wire::ControlMessage& message) {
  if (asking_ == nullptr) return Send(rank, message);
  asking_->Send(message.SerializeAsString());
}

void ControlConnections::Ping(uint32_t rank) {
  wire::ControlMessage message;
  message.set_ping(true);
  Send(rank, message);
  if (!lost(rank)) overdue_.try_emplace(rank);
}

void ControlConnections::Ask(std::span<const uint32_t> ranks, wire::Query query, Duration timeout,
                             std::function<void(const Replies&)> done) {
  StartQuery(ranks, std::move(query), timeout, std::move(done), IsLarge(ranks.size()));
}

void ControlConnections::AskOnce(uint32_t rank, wire::Query query, Duration timeout,
                                 std::function<void(const Replies&)> done) {
  StartQuery({&rank, 1}, std::move(query), timeout, std::move(done), !connections_.contains(rank));
}

void ControlConnections::StartQuery(std::span<const uint32_t> ranks, wire::Query query,
                                    Duration timeout, std::function<void(const Replies&)> done,
                                    bool on_short_connections) {
  const uint64_t id = ++last_query_;
  PendingQuery& entry = queries_[id];
  entry.done = std::move(done);
  query.set_id(id);
  wire::ControlMessage message;
  *message.mutable_query() = std::move(query);
  const auto frame =
      on_short_connections ? std::make_shared<std::string>(message.SerializeAsString()) : nullptr;
  for (const uint32_t rank : ranks) {
    if (rank != peer_table_.rank && lost(rank)) continue;
    entry.pending.insert(rank);
    if (frame && rank != peer_table_.rank) {
      AskOnShortConnection(rank, frame, id, timeout, IsNeeded(message));
    } else {
      overdue_.try_emplace(rank);
      Send(rank, message);
    }
  }
  // Each short connection has a timeout of its own, which starts when its turn comes.
  if (frame && !entry.pending.empty()) return;
  reactor_.After(entry.pending.empty() ? Duration() : timeout, [this, id] { Finish(id); });
}

void ControlConnections::AskOnShortConnection(uint32_t rank,
                                              const std::shared_ptr<const std::string>& frame,
                                              uint64_t query, Duration timeout, bool needed) {
  short_.Send({rank, frame, timeout, [=, this](const std::string& reply, const absl::Status& why) {
                 wire::ControlMessage message;
                 if (!muted_ && message.ParseFromString(reply) && message.has_reply())
                   Deliver(rank, message);
                 if (!why.ok()) HandleClose(rank, why, /*heard=*/false, needed);
                 Settle(query, rank);
               }});
}

void ControlConnections::Finish(uint64_t entry) {
  if (const auto over = queries_.extract(entry)) over.mapped().done(over.mapped().replies);
}

void ControlConnections::Deliver(uint32_t from, const wire::ControlMessage& message) {
  // A rank that was given up stays out, whatever it says when it comes back.
  const wire::PeerExit* peer_exit = ExitOf(from);
  if (from != peer_table_.rank && peer_exit != nullptr &&
      peer_exit->kind() == wire::PeerExit::SILENT)
    return;
  overdue_.erase(from);
  if (message.has_ping()) {
    wire::ControlMessage reply;
    reply.set_pong(true);
    Send(from, reply);
  } else if (message.has_reply()) {
    const auto entry = queries_.find(message.reply().id());
    if (entry == queries_.end() || entry->second.pending.erase(from) == 0) return;
    entry->second.replies[from] = message.reply();
    if (entry->second.pending.empty()) Finish(message.reply().id());
  } else {
    handlers_.on_message(from, message);
  }
}

void ControlConnections::Closed(uint32_t rank, const FramedConnection& framed,
                                const absl::Status& why) {
  const auto connection = Find(rank, framed);
  const bool heard = connection->second.heard;
  const bool needed = connection->second.needed;
  connections_.erase(connection);
  HandleClose(rank, why, heard, needed);
}

void ControlConnections::HandleClose(uint32_t rank, const absl::Status& why, bool heard,
                                     bool needed) {
  if (muted_) return;
  if (transport::IsLocalFault(why)) {
    overdue_.erase(rank);  // It was never asked.
    if (needed) handlers_.on_exhausted(why);
  }
  // Any other error may be the network's. The next message dials again, and heartbeats decide.
  if (why.ok() || HcclCodeOf(why) == HCCL_E_NOT_FOUND) {
    wire::PeerExit peer_exit;
    peer_exit.set_job_rank(rank);
    peer_exit.set_kind(heard ? wire::PeerExit::DIED : wire::PeerExit::ENDED);
    handlers_.on_exit(peer_exit);
  }
  StopAwaiting(rank);
}

void ControlConnections::StopAwaiting(uint32_t rank) {
  for (const auto& [id, entry] : queries_) Settle(id, rank);
}

void ControlConnections::Settle(uint64_t pending_query, uint32_t rank) {
  const auto entry = queries_.find(pending_query);
  if (entry == queries_.end() || entry->second.pending.erase(rank) == 0) return;
  if (entry->second.pending.empty())
    reactor_.Post([this, pending_query] { Finish(pending_query); });
}

std::map<uint32_t, Duration> ControlConnections::CountSilence(Duration most) {
  const Clock::time_point now = Clock::now();
  std::map<uint32_t, Duration> totals;
  for (auto& [rank, silence] : overdue_) {
    silence.total += std::min<Duration>(now - std::exchange(silence.counted_to, now), most);
    totals[rank] = silence.total;
  }
  return totals;
}

bool ControlConnections::RecordExit(const wire::PeerExit& peer_exit) {
  const wire::PeerExit* known = ExitOf(peer_exit.job_rank());
  if (known != nullptr && known->kind() >= peer_exit.kind()) return false;
  peer_exits_[peer_exit.job_rank()] = peer_exit;
  if (peer_exit.kind() != wire::PeerExit::LEFT) any_failed_ = true;
  overdue_.erase(peer_exit.job_rank());
  StopAwaiting(peer_exit.job_rank());
  return true;
}

const wire::PeerExit* ControlConnections::ExitOf(uint32_t rank) const {
  const auto peer_exit = peer_exits_.find(rank);
  return peer_exit == peer_exits_.end() ? nullptr : &peer_exit->second;
}

void ControlConnections::SendEverywhere(const wire::ControlMessage& message) {
  if (muted_) return;
  const std::string frame = message.SerializeAsString();
  for (const auto& [rank, connection] : connections_) connection.framed->Send(frame);
}

bool ControlConnections::flushed() const {
  return std::ranges::all_of(connections_, [&](const auto& entry) {
    return lost(entry.first) || entry.second.framed->flushed();
  });
}

}  // namespace hcclx::control
