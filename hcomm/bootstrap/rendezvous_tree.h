// The tree through which a large job starts, so that no process has more than kFanOut children's
// connections, or sends more than kFanOut peer tables.
//
// Ranks take their places in the order of arrival. The first kFanOut are the server's children. It
// tells each later one its parent, and hangs up; that rank then calls the parent, and is attached.
// A rank passes its children's messages up, and the server's down. Whoever loses a connection
// reports the death of its other end, and a rank that cannot attach tells the server so.
// - The server sends the peer table only when every rank is attached.
// - A rank stops accepting before it passes up that its last child is attached. So every later call
//   on its listeners waits for the control service.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "hcomm/bootstrap/rendezvous.pb.h"
#include "transport/net/acceptor.h"
#include "transport/net/framed_connection.h"

namespace hcclx::bootstrap {

inline constexpr uint32_t kFanOut = 16;
// For a child to take the answer. A stopped one must not keep its parent for ever.
inline constexpr Duration kDeliverWithin = std::chrono::seconds(10);

// For an index of at least kFanOut.
inline uint32_t ParentOf(uint32_t index) { return index / kFanOut - 1; }

wire::Rendezvous FailureMessage(HcclResult code, absl::string_view text);
absl::Status StatusOf(const wire::Failure& failure);

// The children of one rank. Lives on its reactor's thread.
class Children {
 public:
  struct Handlers {
    std::function<void(const wire::Rendezvous&)> on_message;  // For the server.
    transport::Acceptor::OnExhausted on_exhausted;
  };

  Children(transport::Reactor& reactor, Handlers handlers)
      : reactor_(reactor), handlers_(std::move(handlers)) {}

  // Takes the calls of the children of place `index`, on those of `listeners` that are open.
  absl::Status Await(uint32_t index, uint32_t size, std::span<const Fd* const> listeners,
                     transport::AccessPolicy policy);

  // To all, and the latest greeting also to each that attaches later.
  void Greet(const std::string& frame);
  // The last message. It takes no more calls, and passes nothing more up.
  void Answer(const std::string& frame);
  bool flushed() const;

 private:
  struct Child {
    std::shared_ptr<transport::FramedConnection> connection;
    std::string name;  // Empty until it is attached.
  };

  void Admit(const transport::Hello& hello, Fd socket);
  void OnFrame(transport::FramedConnection& from, const std::string& frame);
  void OnClose(transport::FramedConnection& from);

  transport::Reactor& reactor_;
  const Handlers handlers_;
  std::optional<transport::Acceptor> acceptor_;
  std::map<transport::FramedConnection*, Child> children_;
  uint64_t awaited_ = 0;
  std::string greeting_;
  bool answered_ = false;
};

}  // namespace hcclx::bootstrap
