// Connections that carry one message each, so that a rank can reach all the others, or be reached
// by them, with few descriptors. Used on the service thread alone. Ranks are job ranks.
//
// The caller closes a query's connection when it has the reply. The callee closes any other when it
// has handled the message, and only then does the next such message to that rank start. So those
// keep their order.
//
// A message is queued, then in the window, then late, and can end at any of the last two. Only
// kWindow are in the window at once. A late one keeps its connection, but holds no other rank up.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "transport/net/framed_connection.h"

namespace hcclx::control {

class ShortConnections {
 public:
  static constexpr size_t kWindow = 64;

  struct Message {
    uint32_t rank;
    std::shared_ptr<const std::string> frame;
    // Of a query: how long its reply may take once it has left the queue. Zero for any other.
    Duration timeout{};
    // Optional. The reply is empty if there was none, and `why` is ok unless the connection failed.
    std::function<void(const std::string& reply, const absl::Status& why)> done;
  };

  struct Peers {
    std::function<transport::ConnectRequest(uint32_t rank)> address;
    std::function<bool(uint32_t rank)> unreachable;  // Then its messages end unsent.
    std::function<void(uint32_t rank)> on_late;
  };

  ShortConnections(transport::Reactor& reactor, Peers peers)
      : reactor_(reactor), peers_(std::move(peers)) {}

  // Calls nothing back before it returns.
  void Send(Message message);

  // Once every message but the queries has ended or is late.
  void WhenIdle(transport::Reactor::Action action);

 private:
  struct Started {
    Message message;
    std::shared_ptr<transport::FramedConnection> connection;
    bool late = false;
  };

  void Enqueue(Message message);
  void LeaveWindow(const Message& message);
  void AdvanceSoon();
  void Advance();
  void Start(Message message);
  void CheckLater(uint64_t id);
  void End(uint64_t id, const std::string& reply, const absl::Status& why);

  transport::Reactor& reactor_;
  const Peers peers_;
  std::deque<Message> queue_;
  // For each rank with an ordered message under way, those that follow it.
  std::map<uint32_t, std::deque<Message>> following_;
  std::map<uint64_t, Started> started_;
  std::vector<transport::Reactor::Action> when_idle_;
  size_t in_window_ = 0;
  size_t ordered_ = 0;  // In the queue or the window.
  uint64_t last_id_ = 0;
  bool advance_posted_ = false;
};

}  // namespace hcclx::control
