#include "transport/link_connector.h"

#include "transport/net/asio.h"

namespace hcclx {

void LinkConnector::Add(const Hello& hello, absl::StatusOr<Fd> socket) {
  const std::lock_guard lock(mutex_);
  sockets_[{hello.communicator, hello.from, hello.purpose}] = std::move(socket);
}

absl::StatusOr<Fd> LinkConnector::Poll(const LinkSpec& spec, const Address& address) {
  const auto dial = [](LinkConnector& self, Connector connector, uint32_t peer) -> awaitable<void> {
    Socket socket(self.reactor_);
    const absl::Status status = co_await Connect(socket, connector);
    connector.hello.from = peer;
    self.Add(connector.hello, status.ok() ? absl::StatusOr<Fd>(socket.Reset()) : status);
  };
  const Hello hello = {.purpose = spec.lane,
                       .from = spec.self.rank,
                       .communicator = spec.communicator,
                       .secret = secret_};
  const std::lock_guard lock(mutex_);
  const auto [entry, first] =
      sockets_.try_emplace({spec.communicator, spec.peer.rank, spec.lane}, Fd());
  if (first && spec.dials()) Spawn(reactor_, dial(*this, {address, hello}, spec.peer.rank));
  return std::exchange(entry->second, Fd());
}

void LinkConnector::Forget(uint64_t communicator) {
  const std::lock_guard lock(mutex_);
  std::erase_if(sockets_,
                [&](const auto& entry) { return std::get<0>(entry.first) == communicator; });
}

}  // namespace hcclx
