#include "hcomm/control/heartbeat_ring.h"

#include <algorithm>

#include "base/log.h"

namespace hcclx::control {
namespace {

constexpr size_t kNeighboursEachWay = 2;
constexpr size_t kMostFailures = 4096;
constexpr Duration kExitReportWithin = std::chrono::milliseconds(600);
constexpr int kFewestTicks = 8;
constexpr int kFewestIdleTicks = 3;
constexpr Duration kLongestTick = std::chrono::seconds(1);
// Waking is nearly all that an idle rank costs, so a whole idle job beats only this often. A rank
// that waits for a peer asks it directly, so this delays only the news that nobody is waiting for.
constexpr Duration kIdleTickPerRank = std::chrono::milliseconds(40);
constexpr Duration kLongestIdleTick = std::chrono::seconds(10);

wire::ControlMessage MessageOf(const wire::PeerExit& peer_exit) {
  wire::ControlMessage message;
  *message.mutable_peer_exit() = peer_exit;
  return message;
}

wire::ControlMessage MessageOf(const wire::CommFailure& failure) {
  wire::ControlMessage message;
  *message.mutable_failure() = failure;
  return message;
}

}  // namespace

HeartbeatRing::HeartbeatRing(Reactor& reactor, const PeerTable& peer_table,
                             ControlConnections& connections, CommRegistry& registry,
                             Duration timeout)
    : reactor_(reactor),
      peer_table_(peer_table),
      connections_(connections),
      registry_(registry),
      timeout_(timeout),
      tick_(std::min(timeout / kFewestTicks, kLongestTick)),
      idle_tick_(std::clamp<Duration>(kIdleTickPerRank * std::ssize(peer_table.members), tick_,
                                      std::min(timeout / kFewestIdleTicks, kLongestIdleTick))) {}

void HeartbeatRing::Start(std::function<void(const std::shared_ptr<CommHealth>&)> on_beat) {
  on_beat_ = std::move(on_beat);
  for (const uint32_t rank : Neighbours(/*ahead=*/false)) neighbours_.insert(rank);
  for (const uint32_t rank : Neighbours(/*ahead=*/true)) {
    neighbours_.insert(rank);
    connections_.Ping(rank);
  }
  TickAfter(tick_);
}

std::vector<uint32_t> HeartbeatRing::Neighbours(bool ahead) const {
  const size_t size = peer_table_.members.size();
  std::vector<uint32_t> ranks;
  for (size_t step = 1; step < size && ranks.size() < kNeighboursEachWay; ++step) {
    const uint32_t rank = (peer_table_.rank + (ahead ? step : size - step)) % size;
    if (!connections_.lost(rank)) ranks.push_back(rank);
  }
  return ranks;
}

// What was sent to a lost neighbour may have gone no further, so its successor hears it all again.
void HeartbeatRing::Repair() {
  for (const bool ahead : {true, false}) {
    for (const uint32_t rank : Neighbours(ahead)) {
      if (!neighbours_.insert(rank).second) continue;
      connections_.Ping(rank);
      for (const auto& [lost, peer_exit] : connections_.peer_exits()) {
        if (peer_exit.kind() == wire::PeerExit::DIED ||
            peer_exit.kind() == wire::PeerExit::SILENT) {
          connections_.Send(rank, MessageOf(peer_exit));
        }
      }
      for (const wire::CommFailure& failure : failures_)
        connections_.Send(rank, MessageOf(failure));
    }
  }
}

void HeartbeatRing::SendToNeighbours(const wire::ControlMessage& message) {
  for (const uint32_t rank : neighbours_) connections_.Send(rank, message);
}

void HeartbeatRing::Publish(const wire::PeerExit& peer_exit) {
  const uint32_t rank = peer_exit.job_rank();
  const bool silent = peer_exit.kind() == wire::PeerExit::SILENT;
  if (rank >= peer_table_.members.size() || (rank == peer_table_.rank && !silent)) return;
  if (silent && ignored_reporters_.contains(peer_exit.reporter())) return;
  // If it ever comes back, this is the first thing that it reads.
  if (silent && peer_exit.reporter() == peer_table_.rank)
    connections_.Send(rank, MessageOf(peer_exit));
  if (!connections_.RecordExit(peer_exit)) return;
  neighbours_.erase(rank);
  if (peer_exit.kind() == wire::PeerExit::ENDED) {
    AwaitExitReport(peer_exit);
  } else {
    SendToNeighbours(MessageOf(peer_exit));
  }
  Repair();
  for (const auto& [id, health] : registry_.open()) health->Accept(peer_exit);
}

// A refused connection does not say how a rank went. But one that leaves always tells the
// neighbours that it began with, so these can tell a death from the lack of an exit report.
void HeartbeatRing::AwaitExitReport(wire::PeerExit peer_exit) {
  const size_t size = peer_table_.members.size();
  const size_t ahead = (peer_exit.job_rank() + size - peer_table_.rank) % size;
  if (std::min(ahead, size - ahead) > kNeighboursEachWay) return;
  peer_exit.set_kind(wire::PeerExit::DIED);
  reactor_.After(kExitReportWithin, [this, peer_exit] { Publish(peer_exit); });
}

bool HeartbeatRing::has_failed(uint64_t communicator) const {
  return std::ranges::count(failures_, communicator, &wire::CommFailure::communicator) > 0;
}

void HeartbeatRing::Publish(const wire::CommFailure& failure) {
  if (!has_failed(failure.communicator())) {
    failures_.push_back(failure);
    if (failures_.size() > kMostFailures) failures_.pop_front();
    SendToNeighbours(MessageOf(failure));
  }
  if (CommHealth* health = registry_.Find(failure.communicator())) health->Accept(failure);
}

void HeartbeatRing::ReplayFailures(CommHealth& health) const {
  for (const wire::CommFailure& failure : failures_) {
    if (failure.communicator() == health.membership.id) health.Accept(failure);
  }
  for (const auto& [rank, peer_exit] : connections_.peer_exits()) health.Accept(peer_exit);
}

void HeartbeatRing::SendExitReport(bool exiting) {
  // A program that exits without destroying has no call left to fail.
  for (const auto& [id, health] : registry_.open()) {
    if (health->failed_here()) continue;
    if (const auto failure = health->CompareCalls({}).failure) Publish(*failure);
    if (const absl::Status error = health->MismatchError(); !error.ok())
      Log(LogLevel::kError, error.message());
  }
  wire::PeerExit peer_exit = registry_.ExitReport();
  peer_exit.set_job_rank(peer_table_.rank);
  peer_exit.set_kind(wire::PeerExit::LEFT);
  peer_exit.set_exited(exiting);
  for (const uint32_t rank : neighbours_) connections_.Connect(rank);
  connections_.SendEverywhere(MessageOf(peer_exit));
}

void HeartbeatRing::TickAfter(Duration length) {
  reactor_.After(length, [this, length] { Tick(length); });
}

// A tick adds no more silence than its own length, however late it comes. A rank that was itself
// stopped or starved therefore accuses nobody when it comes back.
void HeartbeatRing::Tick(Duration length) {
  const std::map<uint32_t, Duration> overdue = connections_.CountSilence(length);
  bool idle = overdue.empty() || timeout_ == kForever;
  for (const auto& [id, health] : registry_.open()) {
    idle &= !health->Sample();
    on_beat_(health);
  }
  TickAfter(idle ? idle_tick_ : tick_);
  if (timeout_ == kForever) return;
  for (const auto& [rank, silence] : overdue) {
    if (silence < timeout_ || rank == peer_table_.rank) {
      connections_.Ping(rank);
      continue;
    }
    wire::PeerExit peer_exit;
    peer_exit.set_job_rank(rank);
    peer_exit.set_kind(wire::PeerExit::SILENT);
    peer_exit.set_reporter(peer_table_.rank);
    peer_exit.set_seconds(Seconds(timeout_));
    Publish(peer_exit);
  }
  for (const uint32_t rank : Neighbours(/*ahead=*/true)) {
    if (!overdue.contains(rank)) connections_.Ping(rank);
    // The second neighbour matters only if the first falls silent.
    if (idle) break;
  }
}

}  // namespace hcclx::control
