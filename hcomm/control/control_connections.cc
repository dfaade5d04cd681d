#include "hcomm/control/control_connections.h"

#include <algorithm>
#include <utility>

namespace hcclx::control {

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

FramedConnection& ControlConnections::Connect(uint32_t rank) {
  const auto known = connections_.lower_bound(rank);
  if (known != connections_.end() && known->first == rank) return *known->second.framed;
  const transport::Endpoint& peer = peer_table_.members[rank].endpoint;
  transport::ConnectRequest connector{
      peer.host_id == peer_table_.self().endpoint.host_id ? peer.local : peer.network,
      {.purpose = transport::Hello::kControl, .from = peer_table_.rank},
      peer_table_.secret};
  const auto framed = FramedConnection::Dial(reactor_, std::move(connector), HandlersFor(rank));
  connections_.emplace(rank, Connection{framed, false});
  return *framed;
}

void ControlConnections::Send(uint32_t rank, const wire::ControlMessage& message) {
  if (rank == peer_table_.rank)
    return reactor_.Post([this, rank, message] { Deliver(rank, message); });
  if (muted_ || lost(rank)) return;
  FramedConnection& framed = Connect(rank);
  Find(rank, framed)->second.needed |= !message.query().everything();
  framed.Send(message.SerializeAsString());
}

void ControlConnections::Ping(uint32_t rank) {
  wire::ControlMessage message;
  message.set_ping(true);
  Send(rank, message);
  if (!lost(rank)) overdue_.try_emplace(rank);
}

void ControlConnections::Ask(std::span<const uint32_t> ranks, wire::Query query, Duration timeout,
                             std::function<void(const Replies&)> done) {
  const uint64_t id = ++last_query_;
  PendingQuery& entry = queries_[id];
  entry.done = std::move(done);
  query.set_id(id);
  wire::ControlMessage message;
  *message.mutable_query() = std::move(query);
  for (const uint32_t rank : ranks) {
    if (rank != peer_table_.rank && lost(rank)) continue;
    entry.pending.insert(rank);
    overdue_.try_emplace(rank);
    Send(rank, message);
  }
  reactor_.After(entry.pending.empty() ? Duration() : timeout, [this, id] { Finish(id); });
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
  for (auto& [id, entry] : queries_) {
    if (entry.pending.erase(rank) > 0 && entry.pending.empty()) {
      reactor_.Post([this, id = id] { Finish(id); });
    }
  }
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
