#include "transport/ucx/worker.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <future>
#include <mutex>
#include <set>

#include "base/hash.h"
#include "base/lifetime.h"
#include "base/log.h"
#include "base/thread.h"

namespace hcclx::transport::ucx {
namespace {

// Only a peer that is stopped or cut off takes this long to acknowledge the last messages.
constexpr Duration kLongestFlush = std::chrono::seconds(1);
// The thread's rests, in milliseconds: with work left, while calls poll, and with UCX's descriptor
// armed. That does not report everything, such as a peer in another network namespace.
constexpr int kBusyRest = 1;
constexpr int kAttendedRest = 10;
constexpr int kArmedRest = 100;
// Arming costs system calls at both ends, so only a call that has waited for a while does it.
constexpr uint32_t kPollsBeforeArming = 64;

struct Greeting {
  PeerIdentity worker;
  uint64_t host;
  int64_t pid;
  uint32_t channel;
  uint32_t address_bytes;  // The address follows.
};
constexpr size_t kLongestHandshake = 1 << 20;

struct LiveWorkers {
  std::mutex mutex;
  std::set<Worker*> workers;
};

absl::Status PeerClosed() { return Error(HCCL_E_TCP_TRANSFER, "the connection was closed"); }

// A new socket's buffer has room for a handshake.
absl::Status SendWhole(const Fd& socket, const void* data, size_t bytes) {
  return send(socket.get(), data, bytes, MSG_NOSIGNAL) == static_cast<ssize_t>(bytes)
             ? absl::OkStatus()
             : PeerClosed();
}

// UCX 1.13 asks only whether a process may read its own memory.
bool MayRead(const Greeting& peer) {
  std::byte first{};
  return CmaCopier(static_cast<int>(peer.pid), peer.worker).Read(peer.worker.address, {&first, 1});
}

// UCX aborts if it lacks descriptors when it first uses a layer.
absl::Status CheckSpareDescriptors() {
  std::array<Fd, 8> spare;
  for (Fd& fd : spare) {
    fd = Fd(eventfd(0, EFD_CLOEXEC));
    if (!fd) return SystemError("cannot create a UCX endpoint");
  }
  return absl::OkStatus();
}

// A flush may need the peer's worker to progress, so a byte on the socket wakes its thread.
void StartFlush(Worker::Connection& connection) {
  connection.channel.FlushToPeer();
  if (connection.channel.IsOpen() && !connection.channel.idle())
    SendWhole(connection.socket, "", 1).IgnoreError();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Worker>> Worker::Create(const Endpoint& self) {
  std::unique_ptr<Worker> worker(new Worker);
  // On one of our threads, so that UCX's own inherits a mask that blocks the program's signals.
  std::packaged_task<absl::Status()> start([&] { return worker->Start(self); });
  std::future<absl::Status> started = start.get_future();
  StartThread("hcclx-ucx", std::ref(start)).join();
  HCCLX_RETURN_IF_ERROR(started.get());
  worker->thread_ = StartThread("hcclx-ucx", [self = worker.get()] { self->Run(); });
  // Registered after UCX was loaded, so it runs before UCX's destructors.
  [[maybe_unused]] static const int kExitHook = std::atexit(StopAllAtExit);
  auto& live = ProcessWide<LiveWorkers>();
  const std::lock_guard lock(live.mutex);
  live.workers.insert(worker.get());
  return worker;
}

absl::Status Worker::Start(const Endpoint& self) {
  HCCLX_RETURN_IF_ERROR(LoadApi());
  HCCLX_ASSIGN_OR_RETURN(context_, Context::Create(self.network.ip));
  const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                      .thread_mode = UCS_THREAD_MODE_SERIALIZED};
  HCCLX_RETURN_IF_ERROR(ToStatus(api.ucp_worker_create(context_->get(), &params, &worker_),
                                 "create a worker", "check ulimit -n and ulimit -l"));
  HCCLX_RETURN_IF_ERROR(Handle<Packet::kHello>());
  HCCLX_RETURN_IF_ERROR(Handle<Packet::kData>());
  HCCLX_RETURN_IF_ERROR(Handle<Packet::kStatus>());
  HCCLX_RETURN_IF_ERROR(ToStatus(api.ucp_worker_get_efd(worker_, &events_), "wait for events"));
  ucp_address_t* address = nullptr;
  size_t bytes = 0;
  HCCLX_RETURN_IF_ERROR(
      ToStatus(api.ucp_worker_get_address(worker_, &address, &bytes), "give its address"));
  address_.assign(reinterpret_cast<const char*>(address), bytes);
  api.ucp_worker_release_address(worker_, address);
  identity_ = {RandomId(), reinterpret_cast<uintptr_t>(&identity_)};
  host_ = StableHash(self.host_id);

  sockets_ = Fd(epoll_create1(EPOLL_CLOEXEC));
  wake_ = Fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  return sockets_ && wake_ ? absl::OkStatus() : SystemError("cannot start UCX's thread");
}

template <Packet kPacket>
absl::Status Worker::Handle() {
  const auto deliver = [](void* self, const void* bytes, size_t header_bytes, void* data,
                          size_t length, const ucp_am_recv_param_t* param) {
    Header header;
    if (header_bytes != sizeof(header)) return UCS_OK;
    std::memcpy(&header, bytes, sizeof(header));
    const auto& connections = static_cast<Worker*>(self)->connections_;
    const auto found = connections.find(header.channel);
    if (found == connections.end()) return UCS_OK;
    Channel& channel = found->second->channel;
    try {
      return channel.OnPacket(kPacket, header, data, length, *param);
    } catch (const std::bad_alloc&) {  // It must not pass through UCX.
      channel.Check(SystemError("cannot receive", ENOMEM));
      return UCS_OK;
    }
  };
  const ucp_am_handler_param_t param = {
      .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                    UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
      .id = static_cast<unsigned>(kPacket),
      .flags = UCP_AM_FLAG_WHOLE_MSG,
      .cb = deliver,
      .arg = this};
  return ToStatus(api.ucp_worker_set_am_recv_handler(worker_, &param), "take active messages");
}

Worker::~Worker() {
  {
    auto& live = ProcessWide<LiveWorkers>();
    const std::lock_guard lock(live.mutex);
    live.workers.erase(this);
  }
  Stop();
  if (worker_ == nullptr) return;
  for (const auto& [id, connection] : connections_) Close(*connection);
  const auto idle = [&] {
    return std::ranges::all_of(connections_,
                               [](const auto& entry) { return entry.second->channel.idle(); });
  };
  if (running()) {
    ProgressUntilQuiet();
    AwaitBriefly(idle);
  }
  if (running() && idle()) {
    api.ucp_worker_destroy(worker_);
    return;
  }
  // UCX would abort over the requests that are left, so it keeps what they refer to.
  for (auto& [id, connection] : connections_) std::ignore = connection.release();
  std::ignore = context_.release();
}

void Worker::Halt(const absl::Status& cause) {
  halt_cause_.Update(cause);
  for (const auto& [id, connection] : connections_) {
    connection->channel.Check(cause);
    Close(*connection);
    connection->channel.DropRegistrations();
  }
  context_->DropAll();
}

void Worker::Stop() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  eventfd_write(wake_.get(), 1);
  thread_.join();
}

// The kernel delivers what a dead process wrote to a socket, but nothing does so for UCX.
void Worker::StopAllAtExit() {
  auto& live = ProcessWide<LiveWorkers>();
  const std::lock_guard live_lock(live.mutex);
  // A signal handler may have called exit while its thread held a worker's lock.
  const Deadline deadline = After(kLongestFlush);
  std::vector<Worker*> workers;
  for (Worker* worker : live.workers) {
    std::unique_lock lock(worker->lock_, std::defer_lock);
    for (Backoff backoff; !lock.try_lock() && Clock::now() < deadline;) backoff.Pause();
    if (!lock) continue;
    for (const auto& [id, connection] : worker->connections_) StartFlush(*connection);
    workers.push_back(worker);
  }
  for (Worker* worker : workers) {
    worker->AwaitBriefly([&] {
      return std::ranges::all_of(worker->connections_, [](const auto& entry) {
        return entry.second->channel.idle() || !entry.second->channel.error().ok();
      });
    });
  }
  for (Worker* worker : workers) worker->Stop();
}

template <typename Condition>
void Worker::AwaitBriefly(Condition done) {
  const Deadline deadline = After(kLongestFlush);
  for (Backoff backoff; Clock::now() < deadline; backoff.Pause()) {
    const std::lock_guard lock(lock_);
    if (done()) return;
    Progress();
  }
}

void Worker::Adopt(const LinkConnector::Key& key, Fd socket) {
  const std::lock_guard lock(inbox_mutex_);
  inbox_.adopted.emplace_back(key, std::move(socket));
  eventfd_write(wake_.get(), 1);
}

void Worker::Forget(uint64_t communicator) {
  const std::lock_guard lock(inbox_mutex_);
  inbox_.forgotten.push_back(communicator);
  eventfd_write(wake_.get(), 1);
}

void Worker::TakeInbox() {
  std::unique_lock lock(inbox_mutex_);
  Inbox inbox = std::exchange(inbox_, {});
  lock.unlock();
  for (auto& [key, socket] : inbox.adopted) Greet(key, std::move(socket));
  for (const uint64_t communicator : inbox.forgotten) {
    for (const auto& [id, connection] : connections_) {
      if (std::get<0>(connection->key) != communicator) continue;
      if (connection->user != Connection::User::kNone) continue;
      connection->user = Connection::User::kGone;
      Close(*connection);
    }
  }
}

void Worker::Greet(const LinkConnector::Key& key, Fd socket) {
  const uint32_t id = ++last_connection_;
  Connection& connection =
      *connections_.emplace(id, std::make_unique<Connection>(*context_, worker_)).first->second;
  connection.key = key;
  connection.id = id;
  if (!connection.channel.Check(halt_cause_)) return;
  connection.socket = std::move(socket);
  const Greeting greeting = {identity_, host_, getpid(), id,
                             static_cast<uint32_t>(address_.size())};
  const std::string bytes =
      std::string(reinterpret_cast<const char*>(&greeting), sizeof(greeting)) + address_;
  connection.channel.Check(SendWhole(connection.socket, bytes.data(), bytes.size()));
  epoll_event event = {.events = EPOLLIN, .data = {.ptr = &connection}};
  if (epoll_ctl(sockets_.get(), EPOLL_CTL_ADD, connection.socket.get(), &event) != 0)
    connection.channel.Check(SystemError("cannot watch a link's socket"));
}

Worker::Connection* Worker::Claim(const LinkConnector::Key& key) {
  TakeInbox();
  for (const auto& [id, connection] : connections_) {
    if (connection->key != key || connection->user != Connection::User::kNone) continue;
    connection->user = Connection::User::kLink;
    return connection.get();
  }
  return nullptr;
}

void Worker::Finish(Connection& connection) {
  Channel& channel = connection.channel;
  std::unique_lock lock(lock_);
  StartFlush(connection);
  lock.unlock();
  AwaitBriefly([&] { return channel.idle() || !channel.error().ok(); });
  lock.lock();
  Close(connection);
  connection.user = Connection::User::kGone;
}

void Worker::Close(Connection& connection) {
  connection.channel.Close();
  CloseSocket(connection);
}

void Worker::CloseSocket(Connection& connection) {
  if (connection.socket) epoll_ctl(sockets_.get(), EPOLL_CTL_DEL, connection.socket.get(), nullptr);
  connection.socket = Fd();
}

void Worker::ServeSockets() {
  std::array<epoll_event, 64> events{};
  const int count = epoll_wait(sockets_.get(), events.data(), events.size(), 0);
  for (int at = 0; at < count; ++at) Read(*static_cast<Connection*>(events[at].data.ptr));
}

void Worker::Read(Connection& connection) {
  std::array<char, 4096> bytes{};
  const ssize_t got = recv(connection.socket.get(), bytes.data(), bytes.size(), 0);
  if (got < 0 && WouldBlock()) return;
  if (got > 0 && connection.channel.endpoint() != nullptr) return ProgressUntilQuiet();
  if (got <= 0 || connection.received.size() > kLongestHandshake) {
    ProgressUntilQuiet();  // What the peer sent before it went comes first.
    connection.channel.Check(PeerClosed());
  } else {
    connection.received.append(bytes.data(), got);
    if (connection.channel.Check(Handshake(connection))) return;
  }
  CloseSocket(connection);
}

// Does nothing until all of the peer's part has come.
absl::Status Worker::Handshake(Connection& connection) {
  const std::string& received = connection.received;
  Greeting greeting{};
  if (received.size() < sizeof(greeting)) return absl::OkStatus();
  std::memcpy(&greeting, received.data(), sizeof(greeting));
  const size_t address_end = sizeof(greeting) + greeting.address_bytes;
  const bool leads = identity_.process < greeting.worker.process;
  Peer& peer = peers_[greeting.worker.process];
  uint32_t index = peer.endpoints;
  if (received.size() < address_end + (leads ? 0 : sizeof(index))) return absl::OkStatus();
  HCCLX_RETURN_IF_ERROR(CheckSpareDescriptors());
  if (leads) {
    HCCLX_RETURN_IF_ERROR(SendWhole(connection.socket, &index, sizeof(index)));
  } else {
    std::memcpy(&index, received.data() + address_end, sizeof(index));
  }
  HCCLX_ASSIGN_OR_RETURN(ucp_ep_h endpoint,
                         EndpointAt(peer, index, received.data() + sizeof(greeting)));
  connection.channel.Connect(endpoint, greeting.channel,
                             greeting.host == host_ && MayRead(greeting));
  return absl::OkStatus();
}

absl::StatusOr<ucp_ep_h> Worker::EndpointAt(Peer& peer, uint32_t index, const void* address) {
  const auto on_error = [](void* self, ucp_ep_h endpoint, ucs_status_t status) {
    for (const auto& [id, connection] : static_cast<Worker*>(self)->connections_) {
      if (connection->channel.endpoint() == endpoint)
        connection->channel.Fail(status, "reach the peer");
    }
  };
  const ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                                UCP_EP_PARAM_FIELD_ERR_HANDLER,
                                  .address = static_cast<const ucp_address_t*>(address),
                                  .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                                  .err_handler = {on_error, this}};
  ucs_status_t status = UCS_ERR_UNREACHABLE;
  for (; peer.endpoints <= index; ++peer.endpoints) {
    ucp_ep_h endpoint = nullptr;
    status = api.ucp_ep_create(worker_, &params, &endpoint);
    if (status == UCS_OK) peer.unused[peer.endpoints] = endpoint;
  }
  if (const auto found = peer.unused.extract(index)) return found.mapped();
  return ToStatus(status, "connect",
                  "UCX_TLS and UCX_NET_DEVICES must allow a layer that joins the two ranks");
}

bool Worker::Progress() {
  if (!running()) return false;
  attended_ = true;
  if (api.ucp_worker_progress(worker_) > 0) {
    idle_polls_ = 0;
    return true;
  }
  if (Backoff::oversubscribed() && ++idle_polls_ > kPollsBeforeArming &&
      api.ucp_worker_arm(worker_) == UCS_OK) {
    Backoff::WakeOn(events_, POLLIN);
  }
  return false;
}

void Worker::ProgressUntilQuiet() {
  for (int round = 0; round < kMostRounds && api.ucp_worker_progress(worker_) > 0; ++round) {
  }
}

int Worker::Tick(bool& armed) {
  const std::lock_guard lock(lock_);
  TakeInbox();
  if (!running()) return kArmedRest;
  ServeSockets();
  const bool attended = std::exchange(attended_, false);
  const bool connecting = std::ranges::any_of(connections_, [](const auto& entry) {
    return !entry.second->channel.IsOpen() && entry.second->channel.error().ok();
  });
  const bool needed = !attended || connecting;
  if (needed) ProgressUntilQuiet();
  for (auto next = connections_.begin(); next != connections_.end();) {
    const auto entry = next++;
    Connection& connection = *entry->second;
    connection.channel.FetchWaiting(/*all=*/!attended);
    if (connection.user == Connection::User::kGone && connection.channel.idle())
      connections_.erase(entry);
  }
  context_->DropFreed();
  if (!needed) return kAttendedRest;
  ProgressUntilQuiet();
  armed = api.ucp_worker_arm(worker_) == UCS_OK;
  return armed && !connecting ? kArmedRest : kBusyRest;
}

void Worker::Run() {
  std::array<pollfd, 3> waits = {{{wake_.get(), POLLIN}, {sockets_.get(), POLLIN}, {-1, POLLIN}}};
  while (!stopping_) {
    bool armed = false;
    int rest = kAttendedRest;
    try {
      rest = Tick(armed);
    } catch (const std::exception& exception) {
      Log(LogLevel::kError, "UCX's thread failed a step: ", exception.what());
    }
    waits[2].fd = armed ? events_ : -1;
    poll(waits.data(), waits.size(), rest);
    if (eventfd_t count = 0; waits[0].revents != 0) eventfd_read(wake_.get(), &count);
  }
}

}  // namespace hcclx::transport::ucx
