#include "transport/link_connector.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/lifetime.h"
#include "base/text.h"
#include "device/memory/arena.h"
#include "device/memory/free_space.h"
#include "transport/dma/mapping.h"
#include "transport/net/asio.h"

namespace hcclx::transport {
namespace {

enum Reply : uint8_t { kAccepted, kCrossed, kRefused };  // The cause follows a refusal.

struct ConnectorsOfProcess {
  std::mutex mutex;  // Taken before any connector's.
  std::map<std::string, LinkConnector*> by_name;
};

absl::Status Closed() { return Error(HCCL_E_REMOTE, "the connection was closed"); }

awaitable<absl::Status> Send(Socket& socket, asio::const_buffer data, std::vector<int> files) {
  while (!SendWithFiles(socket.fd(), data.data(), data.size(), files)) {
    if (errno == EPIPE || errno == ECONNRESET) co_return Closed();
    // The kernel limits how many descriptors a user has in flight; peers will take some out.
    if (!WouldBlock() && errno != ETOOMANYREFS) co_return SystemError("cannot open a link");
    co_await Sleep(std::chrono::milliseconds(1));
  }
  co_return absl::OkStatus();
}

awaitable<absl::Status> Receive(Socket& socket, asio::mutable_buffer data, std::vector<Fd>& files) {
  while (true) {
    const ssize_t got = ReceiveWithFiles(socket.fd(), data.data(), data.size(), files);
    if (got < 0 && errno == EMFILE) co_return SystemError("cannot receive a peer's shared memory");
    if (got >= 0 || !WouldBlock())
      co_return got == static_cast<ssize_t>(data.size()) ? absl::OkStatus() : Closed();
    co_await socket.async_wait(Socket::wait_read, use_awaitable);
  }
}

absl::StatusOr<Fd> NewSharedMemory(size_t bytes) {
  bytes = device::RoundUp(bytes, getpagesize());  // As its mapping is.
  Fd file = Fd::Open([] { return memfd_create("hcclx-link", MFD_CLOEXEC); });
  if (file && ftruncate(file.get(), static_cast<off_t>(bytes)) == 0) return file;
  return SystemError("cannot create shared memory");
}

absl::StatusOr<LinkResources> MapShared(const Fd& file, size_t bytes) {
  HCCLX_ASSIGN_OR_RETURN(std::shared_ptr<Mapping> memory, Mapping::Of(file, bytes));
  return LinkResources{.shared_bytes = bytes, .memory = std::move(memory)};
}

absl::StatusOr<LinkResources> ShareWithProcess(const Socket& socket, uint64_t process, Fd arena,
                                               const Fd& file, size_t bytes) {
  HCCLX_ASSIGN_OR_RETURN(LinkResources link, MapShared(file, bytes));
  link.peer_arena = PeerArena::Of(process, std::move(arena));
  link.peer_pid = PeerCredentials(socket.fd()).pid;
  return link;
}

// With a code that IsLocalFault knows.
absl::StatusOr<int> OwnArena() {
  const absl::StatusOr<int> arena = device::ArenaFd();
  return arena.ok() ? arena : Error(HCCL_E_SYSCALL, arena.status().message());
}

}  // namespace

struct LinkConnector::Protocol {
  using Result = absl::StatusOr<LinkResources>;

  static awaitable<void> Dial(LinkConnector& self, Key key, uint32_t generation,
                              const Endpoint& peer, uint64_t bytes) {
    const auto [communicator, rank, traffic_class] = key;
    Socket socket(self.reactor_);
    const ConnectRequest connector = {.address = bytes > 0 ? peer.local : peer.network,
                                      .hello = {.purpose = traffic_class,
                                                .from = self.self_.rank,
                                                .generation = generation,
                                                .communicator = communicator},
                                      .secret = self.secret_};
    absl::Status status = co_await Connect(socket, connector);
    if (status.ok() && bytes > 0) status = co_await SendRequest(socket, bytes);
    Reply reply = kRefused;
    std::vector<Fd> files;
    if (status.ok()) status = co_await Receive(socket, asio::buffer(&reply, 1), files);
    if (status.ok() && reply == kCrossed) co_return;
    if (status.ok() && (reply != kAccepted || files.size() != (bytes > 0 ? 2 : 0))) {
      status = co_await ReceiveRefusal(socket);
    }
    Result result = status.ok() ? Result(LinkResources()) : status;
    if (status.ok() && bytes == 0) result->socket = socket.Reset();
    if (status.ok() && bytes > 0) {
      result = ShareWithProcess(socket, peer.process, std::move(files[0]), files[1], bytes);
    }
    if (IsLocalFault(result.status())) self.on_exhausted_(communicator, result.status());
    self.Finish(key, generation, State::kDialing, std::move(result));
  }

  static awaitable<absl::Status> SendRequest(Socket& socket, uint64_t bytes) {
    const absl::StatusOr<int> arena = OwnArena();
    if (!arena.ok()) co_return arena.status();
    const std::vector<int> files = {*arena};
    co_return co_await Send(socket, asio::buffer(&bytes, sizeof(bytes)), files);
  }

  static awaitable<absl::Status> ReceiveRefusal(Socket& socket) {
    constexpr size_t kLongest = 1000;
    std::string cause;
    error_code ended;
    co_await asio::async_read(socket, asio::dynamic_buffer(cause, kLongest), Into(ended));
    co_return Error(HCCL_E_REMOTE, "the peer ", Printable(cause));
  }

  static awaitable<void> Answer(LinkConnector& self, Key key, uint32_t generation, uint64_t process,
                                Fd fd, bool crossed) {
    Socket socket(self.reactor_, std::move(fd));
    Result result = co_await Agree(socket, process, crossed);
    if (IsLocalFault(result.status())) {
      self.on_exhausted_(std::get<0>(key), result.status());
      const std::string refusal = char{kRefused} + std::string(result.status().message());
      SendWithFiles(socket.fd(), refusal.data(), refusal.size(), {});
    }
    if (!crossed) self.Finish(key, generation, State::kAccepting, std::move(result));
  }

  static awaitable<Result> Agree(Socket& socket, uint64_t process, bool crossed) {
    const bool shared = LocalAddressOf(socket.fd()).ip.empty();
    uint64_t bytes = 0;
    std::vector<Fd> received;
    if (shared) {
      const absl::Status status =
          co_await Receive(socket, asio::buffer(&bytes, sizeof(bytes)), received);
      if (!status.ok()) co_return status;
      if (received.size() != 1) co_return Closed();
    }
    Result result = LinkResources();
    absl::StatusOr<Fd> file;
    std::vector<int> files;
    if (shared && !crossed) {
      const absl::StatusOr<int> arena = OwnArena();
      file = arena.ok() ? NewSharedMemory(bytes) : arena.status();
      if (!file.ok()) co_return file.status();
      result = ShareWithProcess(socket, process, std::move(received[0]), *file, bytes);
      if (!result.ok()) co_return result;
      files = {*arena, file->get()};
    }
    const Reply reply = crossed ? kCrossed : kAccepted;
    const absl::Status sent = co_await Send(socket, asio::buffer(&reply, 1), files);
    if (!sent.ok()) co_return sent;
    if (!shared) result->socket = socket.Reset();
    co_return result;
  }
};

LinkConnector::LinkConnector(Reactor& reactor, const Endpoint& self, const Secret& secret,
                             OnExhausted on_exhausted)
    : reactor_(reactor), self_(self), secret_(secret), on_exhausted_(std::move(on_exhausted)) {
  auto& all = ProcessWide<ConnectorsOfProcess>();
  const std::lock_guard lock(all.mutex);
  all.by_name[self_.local.local_name] = this;
}

LinkConnector::~LinkConnector() {
  auto& all = ProcessWide<ConnectorsOfProcess>();
  const std::lock_guard lock(all.mutex);
  all.by_name.erase(self_.local.local_name);
}

absl::StatusOr<std::optional<LinkResources>> LinkConnector::Poll(const LinkSpec& spec,
                                                                 size_t shared_bytes,
                                                                 uint32_t generation) {
  const Key key(spec.communicator, spec.peer.rank, spec.traffic_class);
  const bool threads = shared_bytes > 0 && spec.peer.process == self_.process;
  if (threads) HCCLX_RETURN_IF_ERROR(ConnectThread(spec, shared_bytes));
  const std::lock_guard lock(mutex_);
  const auto link = links_.find(key);
  if (link == links_.end() || link->second.generation < generation) {
    if (threads) return std::nullopt;
    links_[key] = {.state = State::kDialing, .generation = generation};
    reactor_.Post([this, key, generation, &peer = spec.peer, shared_bytes] {
      Spawn(reactor_, Protocol::Dial(*this, key, generation, peer, shared_bytes));
    });
    return std::nullopt;
  }
  auto result = std::exchange(link->second.result, std::nullopt);
  if (result.ok() && *result && (*result)->shared_bytes != shared_bytes) {
    return Error(HCCL_E_PARA, "the two ends differ in the size of their buffers; give every rank ",
                 "the same hcclBufferSize");
  }
  return result;
}

// Threads use one mapping, or ThreadSanitizer could not see them synchronise.
absl::Status LinkConnector::ConnectThread(const LinkSpec& spec, size_t shared_bytes) {
  auto& all = ProcessWide<ConnectorsOfProcess>();
  const std::lock_guard all_lock(all.mutex);
  const auto found = all.by_name.find(spec.peer.local.local_name);
  if (found == all.by_name.end()) return absl::OkStatus();  // It is still starting, or has gone.
  LinkConnector& peer = *found->second;
  const std::scoped_lock lock(mutex_, peer.mutex_);
  const Key key(spec.communicator, spec.peer.rank, spec.traffic_class);
  if (links_.contains(key)) return absl::OkStatus();
  HCCLX_ASSIGN_OR_RETURN(const Fd file, NewSharedMemory(shared_bytes));
  HCCLX_ASSIGN_OR_RETURN(LinkResources link, MapShared(file, shared_bytes));
  peer.links_.emplace(
      Key(spec.communicator, self_.rank, spec.traffic_class),
      Entry{State::kDone, LinkResources{.shared_bytes = shared_bytes, .memory = link.memory}});
  links_.emplace(key, Entry{State::kDone, std::move(link)});
  return absl::OkStatus();
}

void LinkConnector::Accept(const Hello& hello, const Endpoint& peer, Fd socket) {
  const Key key(hello.communicator, peer.rank, hello.purpose);
  std::unique_lock lock(mutex_);
  const auto link = links_.find(key);
  const bool unknown = link == links_.end() || link->second.generation < hello.generation;
  const bool crossed =
      !unknown && (link->second.generation > hello.generation ||
                   link->second.state != State::kDialing || self_.rank < peer.rank);
  if (!crossed) links_[key] = {.state = State::kAccepting, .generation = hello.generation};
  lock.unlock();
  Spawn(reactor_,
        Protocol::Answer(*this, key, hello.generation, peer.process, std::move(socket), crossed));
}

void LinkConnector::Finish(const Key& key, uint32_t generation, State state,
                           absl::StatusOr<LinkResources> result) {
  const std::lock_guard lock(mutex_);
  const auto link = links_.find(key);
  if (link == links_.end() || link->second.generation != generation || link->second.state != state)
    return;
  link->second.state = State::kDone;
  if (result.ok() && result->socket && (std::get<2>(key) & kOwnedClass) == 0) {
    socket_cache_.Adopt(key, generation, std::move(result->socket));
  } else if (result.ok()) {
    link->second.result = std::optional(*std::move(result));
  } else {
    link->second.result = result.status();
  }
  HandToOwner(key, link->second);
}

void LinkConnector::HandToOwner(const Key& key, Entry& link) {
  if (owner_ && (std::get<2>(key) & kOwnedClass) != 0 && link.result.ok() && *link.result)
    owner_->Adopt(key, std::move(std::exchange(*link.result, std::nullopt)->socket));
}

LinkConnector::SocketOwner* LinkConnector::owner() {
  const std::lock_guard lock(mutex_);
  return owner_.get();
}

void LinkConnector::SetOwner(std::unique_ptr<SocketOwner> owner) {
  const std::lock_guard lock(mutex_);
  if (!owner_) owner_ = std::move(owner);
  for (auto& [key, link] : links_) HandToOwner(key, link);
}

void LinkConnector::Forget(uint64_t communicator) {
  const std::lock_guard lock(mutex_);
  std::erase_if(links_, [&](const auto& link) { return std::get<0>(link.first) == communicator; });
  socket_cache_.Forget(communicator);
  if (owner_) owner_->Forget(communicator);
}

}  // namespace hcclx::transport
