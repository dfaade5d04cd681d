#include "transport/net/acceptor.h"

#include <fcntl.h>

#include <algorithm>
#include <list>

#include "base/log.h"
#include "transport/net/asio.h"

namespace hcclx::transport {
namespace {

constexpr Duration kGreetWithin = std::chrono::seconds(20);
constexpr Duration kRetryAccept = std::chrono::milliseconds(10);
// Idle connections cannot use up the descriptors: the oldest makes room, once it has had the time
// to greet. Until then new callers wait in the kernel's queue.
constexpr size_t kMostPending = 256;
constexpr Duration kEvictAfter = std::chrono::milliseconds(100);
// A caller that stays silent for this long no longer holds others up, even for a descriptor.
constexpr Duration kPresumeStoppedAfter = std::chrono::seconds(1);
constexpr ptrdiff_t kMostProving = 64;

// A caller that has not greeted yet.
struct PendingSocket : Socket {
  using Socket::Socket;

  // Its reader closes it, unless the whole greeting has come meanwhile.
  void Evict() {
    evicted = true;
    error_code ignored;
    std::ignore = cancel(ignored);
  }

  const Clock::time_point since = Clock::now();
  bool evicted = false;
};

bool IsCurrent(const Hello& hello) {
  return hello.magic == Hello::kMagic && hello.version == Hello::kProtocolVersion;
}

// Another version's greeting may be shorter, so of that it awaits only the start.
awaitable<bool> ReadHello(PendingSocket& socket, Hello& hello) {
  size_t got = 0;
  while (got < (IsCurrent(hello) ? sizeof(hello) : offsetof(Hello, from))) {
    error_code error;
    got += socket.read_some(asio::buffer(&hello, sizeof(hello)) + got, error);
    if (!error) continue;
    if (error != asio::error::would_block || socket.evicted) co_return false;
    co_await socket.async_wait(Socket::wait_read, Into(error));
  }
  co_return true;
}

Fd OpenSpare() {
  return Fd::Open([] { return open("/", O_PATH | O_CLOEXEC); });
}

}  // namespace

struct Acceptor::State {
  static awaitable<void> AcceptAll(std::shared_ptr<State> self, Socket& listener) {
    const bool local = LocalAddressOf(listener.fd()).ip.empty();
    while (true) {
      error_code ignored;
      co_await listener.async_wait(Socket::wait_read, Into(ignored));
      while (!self->closed && self->Busy()) co_await Sleep(kRetryAccept);
      if (self->closed) co_return;
      Fd fd = Accept(listener.fd());
      if (!fd && !WouldBlock()) {
        if (errno == EMFILE || errno == ENFILE) self->MakeRoom();
        co_await Sleep(kRetryAccept);
      }
      if (!fd || (local && !PeerIsThisUser(fd))) continue;
      if (self->pending.size() >= kMostPending) self->EvictOldest();
      self->pending.push_back(std::make_shared<PendingSocket>(self->reactor, std::move(fd)));
      Spawn(self->reactor, Greet(self, self->pending.back(), local));
    }
  }

  // The listener's side of what auth.h describes.
  static awaitable<void> Greet(std::shared_ptr<State> self, std::shared_ptr<PendingSocket> socket,
                               bool local) {
    asio::steady_timer limit(socket->get_executor(), kGreetWithin);
    limit.async_wait([socket](error_code cancelled) {
      if (!cancelled) socket->Evict();
    });
    error_code error;
    Hello hello;
    const bool greeted = co_await ReadHello(*socket, hello);
    // A rank that is stopped after this point is for the heartbeats to judge.
    limit.cancel();
    self->pending.remove(socket);
    if (!greeted || hello.magic != Hello::kMagic || !socket->is_open()) co_return;
    if (!IsCurrent(hello) || !self->Allows(hello, socket->fd(), local)) {
      const uint32_t refusal = 0;
      socket->write_some(asio::buffer(&refusal, sizeof(refusal)), error);
      co_return;
    }
    if (!local) {
      const Secret& secret = self->policy.secret;
      Challenge challenge = {.nonce = RandomSecret()};
      challenge.proof = Prove(Prover::kListener, secret, hello, challenge.nonce);
      Proof proof{};
      const auto turn = self->proving.insert(self->proving.end(), Clock::now());
      co_await asio::async_write(*socket, asio::buffer(&challenge, sizeof(challenge)), Into(error));
      if (!error) co_await asio::async_read(*socket, asio::buffer(proof), Into(error));
      self->proving.erase(turn);
      if (!SameProof(proof, Prove(Prover::kCaller, secret, hello, challenge.nonce))) co_return;
    }
    if (!self->closed) self->admit(hello, socket->Reset());
    if (!self->closed && hello.purpose != Hello::kStatus) self->RestoreSpare();
  }

  bool Allows(const Hello& hello, const Fd& socket, bool local) const {
    if (hello.purpose == Hello::kStatus || hello.purpose == Hello::kDuplicate) return local;
    if (!SameProof(hello.proof, Prove(Prover::kHello, policy.secret, hello))) return false;
    if (local || !policy.whitelist) return true;
    const std::string ip = PeerIpOf(socket);
    if (std::ranges::count(*policy.whitelist, ip) > 0) return true;
    Log(LogLevel::kWarning, "refused a call from ", ip, ", which is not an address of this job");
    return false;
  }

  bool Busy() const {
    const Clock::time_point now = Clock::now();
    if (pending.size() >= kMostPending && now - pending.front()->since < kEvictAfter) return true;
    return std::ssize(proving) >= kMostProving &&
           now - *std::prev(proving.end(), kMostProving) < kPresumeStoppedAfter;
  }

  void EvictOldest() {
    Log(LogLevel::kDebug, "to make room, the oldest caller that has not greeted is dropped");
    pending.front()->Evict();
    pending.pop_front();
  }

  // The spare lets one more caller in, to learn whether it is a rank and to tell it the cause.
  void MakeRoom() {
    if (spare) {
      Log(LogLevel::kDebug, "no descriptor is free, so the spare one accepts the next caller");
      spare = Fd();
    } else if (pending.empty()) {
      on_exhausted(SystemError("cannot accept a connection"));
    } else if (Clock::now() - pending.front()->since > kPresumeStoppedAfter) {
      EvictOldest();
    }
  }

  void RestoreSpare() {
    if (!spare) spare = OpenSpare();
    if (!spare && pending.empty()) on_exhausted(SystemError("cannot accept more connections"));
  }

  Reactor& reactor;
  const AccessPolicy policy;
  const Admit admit;
  const OnExhausted on_exhausted;
  Fd spare = OpenSpare();
  bool closed = false;
  std::list<Socket> listeners;
  std::list<std::shared_ptr<PendingSocket>> pending;  // Oldest first.
  std::list<Clock::time_point> proving;  // When each caller that owes its proof was challenged.
};

Acceptor::Acceptor(Reactor& reactor, AccessPolicy policy, Admit admit, OnExhausted on_exhausted)
    : state_(new State{reactor, std::move(policy), std::move(admit), std::move(on_exhausted)}) {}

Acceptor::~Acceptor() {
  state_->closed = true;
  state_->spare = Fd();
  for (Socket& listener : state_->listeners) listener.Reset();
  for (const auto& socket : state_->pending) socket->Reset();
}

void Acceptor::Serve(Fd listener) {
  Socket& socket = state_->listeners.emplace_back(state_->reactor, std::move(listener));
  Spawn(state_->reactor, State::AcceptAll(state_, socket));
}

}  // namespace hcclx::transport
