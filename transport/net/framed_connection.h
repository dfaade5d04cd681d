// A connection for control messages, each framed by its 32-bit length.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "transport/net/reactor.h"
#include "transport/net/socket.h"

namespace hcclx::transport {

class Socket;

// Lives on its reactor's thread, and closes when its owner drops it, which a handler may do.
// Handlers never run inside a call to it.
class FramedConnection : public std::enable_shared_from_this<FramedConnection> {
 public:
  struct Handlers {
    std::function<void(FramedConnection&, const std::string& frame)> on_frame;
    // Ok if the other end closed it, as the kernel does for a process that dies.
    std::function<void(FramedConnection&, const absl::Status& why)> on_close;
    std::function<void(FramedConnection&)> on_connect;  // Optional.
  };

  static std::shared_ptr<FramedConnection> Adopt(Reactor& reactor, Fd socket, Handlers handlers);
  static std::shared_ptr<FramedConnection> Dial(Reactor& reactor, ConnectRequest connector,
                                                Handlers handlers);

  FramedConnection(Reactor& reactor, Fd socket, Handlers handlers);
  ~FramedConnection();

  // Writes at once what the socket takes, and queues the rest.
  void Send(absl::string_view frame);

  bool flushed() const { return outgoing_.empty(); }
  const Fd& socket() const;

 private:
  struct Loops;

  void Write();

  const Handlers handlers_;
  Reactor::Traffic& traffic_;
  const std::shared_ptr<Socket> socket_;  // Its operations keep it alive.
  bool writable_;
  std::string outgoing_;
};

}  // namespace hcclx::transport
