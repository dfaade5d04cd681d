// A node's control connections, which are made when first needed, and its list of lost ranks. Used
// on the node's thread alone. Ranks are job ranks.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "hcomm/bootstrap/roster.h"
#include "hcomm/health/health.pb.h"
#include "transport/net/framed_connection.h"

namespace hcclx {

class Exchange {
 public:
  using Answers = std::map<uint32_t, wire::Answer>;

  struct Handlers {
    std::function<void(uint32_t from, const wire::Note&)> on_note;
    // The rank's end has closed, or nobody listens there.
    std::function<void(const wire::Loss&)> on_loss;
    // This rank has no descriptor for a connection that the job needs.
    std::function<void(const absl::Status&)> on_exhausted;
  };

  Exchange(Reactor& reactor, const Roster& roster, Handlers handlers)
      : reactor_(reactor), roster_(roster), handlers_(std::move(handlers)) {}

  void Adopt(uint32_t rank, Fd socket);

  // The oldest connection, which keeps notes in order; a new one if there is none.
  FramedConnection& Connect(uint32_t rank);

  // Sends nothing to a lost rank. A note to this rank itself arrives later, like any other.
  void Send(uint32_t rank, const wire::Note& note);
  // Likewise, and the rank counts as overdue until it says anything.
  void Ping(uint32_t rank);
  // Calls `done` later, when each rank has answered or cannot, or when the time is up.
  void Ask(std::span<const uint32_t> ranks, wire::Question question, Duration timeout,
           std::function<void(const Answers&)> done);

  // Adds the time since the last count, up to `most`, to the silence of each overdue rank, and
  // returns their totals.
  std::map<uint32_t, Duration> CountSilence(Duration most);

  // False if it is no news.
  bool WriteOff(const wire::Loss& loss);
  const std::map<uint32_t, wire::Loss>& losses() const { return losses_; }
  const wire::Loss* LossOf(uint32_t rank) const;
  bool lost(uint32_t rank) const { return losses_.contains(rank); }

  // Sends the note on every connection, so that none closes unexplained.
  void SendEverywhere(const wire::Note& note);
  bool flushed() const;
  // From now on nothing is sent, and nothing that arrives is noticed.
  void Mute() { muted_ = true; }

 private:
  struct Connection {
    std::shared_ptr<FramedConnection> framed;
    bool heard;           // The rank knows of this connection, and would have said goodbye on it.
    bool needed = false;  // By more than `hcclx status`, which must never fail a job.
  };
  struct Survey {
    std::set<uint32_t> pending;
    Answers answers;
    std::function<void(const Answers&)> done;
  };
  struct Silence {
    Duration total{};
    Clock::time_point counted_to = Clock::now();
  };
  using Connections = std::multimap<uint32_t, Connection>;

  FramedConnection::Handlers HandlersFor(uint32_t rank);
  Connections::iterator Find(uint32_t rank, const FramedConnection& framed);
  void Deliver(uint32_t from, const wire::Note& note);
  void Closed(uint32_t rank, const FramedConnection& framed, const absl::Status& why);
  void StopAwaiting(uint32_t rank);
  void Finish(uint64_t survey);

  Reactor& reactor_;
  const Roster& roster_;
  const Handlers handlers_;
  Connections connections_;  // Two for one rank if both dialled at once.
  std::map<uint32_t, Silence> overdue_;
  std::map<uint32_t, wire::Loss> losses_;
  std::map<uint64_t, Survey> surveys_;
  uint64_t last_survey_ = 0;
  bool muted_ = false;
};

}  // namespace hcclx
