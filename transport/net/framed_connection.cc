#include "transport/net/framed_connection.h"

#include "transport/net/asio.h"

namespace hcclx::transport {

struct FramedConnection::Loops {
  static constexpr uint32_t kLargestFrame = 64 << 20;

  static awaitable<void> Read(std::weak_ptr<FramedConnection> weak,
                              std::shared_ptr<Socket> socket) {
    while (true) {
      error_code error;
      uint32_t length = 0;
      co_await asio::async_read(*socket, asio::buffer(&length, sizeof(length)), Into(error));
      if (length > kLargestFrame && !error) error = asio::error::message_size;
      std::string frame(error ? 0 : length, '\0');
      if (!error) co_await asio::async_read(*socket, asio::buffer(frame), Into(error));
      const std::shared_ptr<FramedConnection> self = weak.lock();
      if (!self) co_return;
      if (error) {
        const bool closed = error == asio::error::eof || error == asio::error::connection_reset;
        co_return Close(*self,
                        closed ? absl::OkStatus()
                               : Error(HCCL_E_NETWORK, "the connection broke: ", error.message()));
      }
      ++self->traffic_.messages_received;
      self->traffic_.bytes_received += sizeof(length) + length;
      self->handlers_.on_frame(*self, frame);
    }
  }

  static awaitable<void> Dial(std::weak_ptr<FramedConnection> weak, std::shared_ptr<Socket> socket,
                              ConnectRequest connector) {
    if (weak.expired()) co_return;
    const absl::Status connected = co_await Connect(*socket, std::move(connector));
    if (const std::shared_ptr<FramedConnection> self = weak.lock()) {
      if (!connected.ok()) co_return Close(*self, connected);
      self->writable_ = true;
      self->Write();
      if (self->handlers_.on_connect) self->handlers_.on_connect(*self);
    }
    co_await Read(weak, socket);
  }

  static void Close(FramedConnection& self, const absl::Status& why) {
    self.outgoing_.clear();
    self.handlers_.on_close(self, why);
  }
};

std::shared_ptr<FramedConnection> FramedConnection::Adopt(Reactor& reactor, Fd socket,
                                                          Handlers handlers) {
  auto self = std::make_shared<FramedConnection>(reactor, std::move(socket), std::move(handlers));
  Spawn(reactor, Loops::Read(self, self->socket_));
  return self;
}

std::shared_ptr<FramedConnection> FramedConnection::Dial(Reactor& reactor, ConnectRequest connector,
                                                         Handlers handlers) {
  auto self = std::make_shared<FramedConnection>(reactor, Fd(), std::move(handlers));
  Spawn(reactor, Loops::Dial(self, self->socket_, std::move(connector)));
  return self;
}

FramedConnection::FramedConnection(Reactor& reactor, Fd socket, Handlers handlers)
    : handlers_(std::move(handlers)),
      traffic_(reactor.traffic()),
      socket_(std::make_shared<Socket>(reactor, std::move(socket))),
      writable_(socket_->is_open()) {}

FramedConnection::~FramedConnection() { socket_->Reset(); }

const Fd& FramedConnection::socket() const { return socket_->fd(); }

void FramedConnection::Send(absl::string_view frame) {
  const uint32_t length = frame.size();
  ++traffic_.messages_sent;
  traffic_.bytes_sent += sizeof(length) + length;
  outgoing_.append(reinterpret_cast<const char*>(&length), sizeof(length));
  outgoing_.append(frame.data(), frame.size());
  Write();
}

// async_write would hold a second frame back until the next turn of the loop. But a rank must have
// sent the cause of a failure before its program can learn of it and abort.
void FramedConnection::Write() {
  if (!writable_ || outgoing_.empty()) return;
  error_code error;
  outgoing_.erase(0, socket_->write_some(asio::buffer(outgoing_), error));
  // A failed write closes nothing: the peer's last frames may still be waiting to be read.
  if (error && error != asio::error::would_block) outgoing_.clear();
  if (outgoing_.empty()) return;
  writable_ = false;
  socket_->async_wait(Socket::wait_write, [weak = weak_from_this()](auto) {
    if (const std::shared_ptr<FramedConnection> self = weak.lock()) {
      self->writable_ = true;
      self->Write();
    }
  });
}

}  // namespace hcclx::transport
