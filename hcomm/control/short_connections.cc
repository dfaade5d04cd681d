#include "hcomm/control/short_connections.h"

#include <utility>

namespace hcclx::control {
namespace {

constexpr Duration kLateAfter = std::chrono::seconds(1);

bool IsOrdered(const ShortConnections::Message& message) { return message.timeout == Duration(); }

}  // namespace

void ShortConnections::Send(Message message) {
  if (IsOrdered(message)) {
    const auto [following, first] = following_.try_emplace(message.rank);
    if (!first) return following->second.push_back(std::move(message));
  }
  Enqueue(std::move(message));
}

void ShortConnections::Enqueue(Message message) {
  if (IsOrdered(message)) ++ordered_;
  queue_.push_back(std::move(message));
  AdvanceSoon();
}

void ShortConnections::LeaveWindow(const Message& message) {
  if (IsOrdered(message)) --ordered_;
  --in_window_;
  AdvanceSoon();
}

void ShortConnections::WhenIdle(transport::Reactor::Action action) {
  when_idle_.push_back(std::move(action));
  AdvanceSoon();
}

void ShortConnections::AdvanceSoon() {
  if (!std::exchange(advance_posted_, true)) reactor_.Post([this] { Advance(); });
}

void ShortConnections::Advance() {
  advance_posted_ = false;
  while (!queue_.empty() && in_window_ < kWindow) {
    Message message = std::move(queue_.front());
    queue_.pop_front();
    Start(std::move(message));
  }
  if (ordered_ > 0) return;
  for (const transport::Reactor::Action& action : std::exchange(when_idle_, {})) action();
}

void ShortConnections::Start(Message message) {
  using transport::FramedConnection;
  const uint64_t id = ++last_id_;
  Started& started = started_.emplace(id, Started{std::move(message)}).first->second;
  ++in_window_;
  if (peers_.unreachable(started.message.rank)) return End(id, "", absl::OkStatus());
  started.connection = FramedConnection::Dial(
      reactor_, peers_.address(started.message.rank),
      {.on_frame = [this, id](FramedConnection&,
                              const std::string& reply) { End(id, reply, absl::OkStatus()); },
       .on_close = [this, id](FramedConnection&, const absl::Status& why) { End(id, "", why); }});
  started.connection->Send(*started.message.frame);
  CheckLater(id);
}

void ShortConnections::CheckLater(uint64_t id) {
  const Message& message = started_.at(id).message;
  reactor_.After(IsOrdered(message) ? kLateAfter : message.timeout, [this, id] {
    if (!started_.contains(id)) return;
    Started& started = started_.at(id);
    if (!std::exchange(started.late, true)) {
      LeaveWindow(started.message);
      peers_.on_late(started.message.rank);
    }
    if (IsOrdered(started.message) && !peers_.unreachable(started.message.rank)) {
      return CheckLater(id);
    }
    End(id, "", absl::OkStatus());
  });
}

void ShortConnections::End(uint64_t id, const std::string& reply, const absl::Status& why) {
  const Started ended = std::move(started_.extract(id).mapped());
  if (!ended.late) LeaveWindow(ended.message);
  if (IsOrdered(ended.message)) {
    std::deque<Message>& following = following_.at(ended.message.rank);
    if (following.empty()) {
      following_.erase(ended.message.rank);
    } else {
      Enqueue(std::move(following.front()));
      following.pop_front();
    }
  }
  if (ended.message.done) ended.message.done(reply, why);
}

}  // namespace hcclx::control
