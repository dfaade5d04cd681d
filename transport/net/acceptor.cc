#include "transport/net/acceptor.h"

#include <algorithm>
#include <list>

#include "base/log.h"
#include "transport/net/asio.h"

namespace hcclx {
namespace {

constexpr Duration kGreetWithin = std::chrono::seconds(20);
constexpr Duration kRetryAccept = std::chrono::milliseconds(200);
// Idle connections cannot use up the descriptors: the oldest makes room.
constexpr size_t kMostPending = 256;

using PendingSocket = std::shared_ptr<Socket>;

}  // namespace

struct Acceptor::State {
  static awaitable<void> AcceptAll(std::shared_ptr<State> self, Socket& listener) {
    const bool local = LocalAddressOf(listener.fd()).ip.empty();
    for (error_code error; listener.is_open();) {
      co_await listener.async_wait(Socket::wait_read, Into(error));
      Fd fd = Accept(listener.fd());
      if (!fd && (errno == EMFILE || errno == ENFILE)) {
        Log(LogLevel::kError, SystemError("cannot accept a connection").message());
        co_await Sleep(kRetryAccept);
      }
      if (!fd || (local && !PeerIsThisUser(fd))) continue;
      if (self->pending.size() >= kMostPending) self->pending.front()->Reset();
      self->pending.push_back(std::make_shared<Socket>(self->reactor, std::move(fd)));
      Spawn(self->reactor, Greet(self, self->pending.back(), local));
    }
  }

  static awaitable<void> Greet(std::shared_ptr<State> self, PendingSocket socket, bool local) {
    asio::steady_timer limit(socket->get_executor(), kGreetWithin);
    limit.async_wait([socket](error_code) { socket->Reset(); });
    error_code error;
    Hello hello;
    co_await asio::async_read(*socket, asio::buffer(&hello, sizeof(hello)), Into(error));
    self->pending.remove(socket);
    if (error || !socket->is_open() || hello.magic != Hello::kMagic) co_return;
    if (self->Allows(hello, socket->fd(), local)) co_return self->admit(hello, socket->Reset());
    // An empty frame tells another job's rank that retrying is useless.
    const uint32_t refusal = 0;
    socket->write_some(asio::buffer(&refusal, sizeof(refusal)), error);
  }

  bool Allows(const Hello& hello, const Fd& socket, bool local) const {
    if (hello.version != Hello::kProtocolVersion) return false;
    if (hello.purpose == Hello::kStatus) return local;
    const Secret& secret = policy.secret;
    // No early exit, so that timing tells nothing.
    if (((hello.secret[0] ^ secret[0]) | (hello.secret[1] ^ secret[1])) != 0) return false;
    return local || !policy.whitelist || std::ranges::count(*policy.whitelist, PeerIpOf(socket));
  }

  Reactor& reactor;
  const AccessPolicy policy;
  const Admit admit;
  std::list<Socket> listeners;
  std::list<PendingSocket> pending;  // Oldest first.
};

Acceptor::Acceptor(Reactor& reactor, AccessPolicy policy, Admit admit)
    : state_(new State{reactor, std::move(policy), std::move(admit)}) {}

Acceptor::~Acceptor() {
  for (Socket& listener : state_->listeners) listener.Reset();
  for (const PendingSocket& socket : state_->pending) socket->Reset();
}

void Acceptor::Serve(Fd listener) {
  Socket& socket = state_->listeners.emplace_back(state_->reactor, std::move(listener));
  Spawn(state_->reactor, State::AcceptAll(state_, socket));
}

}  // namespace hcclx
