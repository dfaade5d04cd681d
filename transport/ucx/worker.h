// A rank's UCP worker, which all its links share, and the thread that keeps it moving.
//
// Each link starts as an authenticated TCP connection, which the worker takes from the connector.
// Both ends send a Greeting with their worker's address. UCX pairs the endpoints between two
// workers in the order of their creation, so the end with the lower id then says which one this
// link has. The socket stays open, to tell of a peer that is flushing or has gone.
//
// Whoever runs a call makes the worker progress. The thread does so while nobody else does, so that
// connecting, sending and closing need no call by the peer.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/backoff.h"
#include "transport/dma/cma_copier.h"
#include "transport/link_connector.h"
#include "transport/ucx/channel.h"

namespace hcclx::transport::ucx {

// How long UCX may take to cancel the requests of a closed endpoint. It exceeds the retries of an
// RDMA device. Tests shorten it.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a constant.
inline Duration longest_cancel = std::chrono::seconds(60);

class Worker final : public LinkConnector::SocketOwner {
 public:
  struct Connection {
    Connection(Context& context, ucp_worker_h worker) : channel(context, worker) {}

    enum class User : uint8_t { kNone, kLink, kGone };

    LinkConnector::Key key;
    uint32_t id = 0;
    User user = User::kNone;
    Fd socket;
    std::string received;  // The handshake.
    Channel channel;
  };

  static absl::StatusOr<std::unique_ptr<Worker>> Create(const Endpoint& self);
  ~Worker() override;

  // These two leave their work to the next holder of the lock. Registering memory can keep that for
  // seconds, and their caller sends the heartbeats.
  void Adopt(const LinkConnector::Key& key, Fd socket) override;
  void Forget(uint64_t communicator) override;

  // Waits, briefly, until the peer has what was sent. Then the connection is the worker's again.
  void Finish(Connection& connection);

  // The rest need this lock, as do the channels.
  SpinLock& lock() { return lock_; }
  // Null until the connector has delivered the socket.
  Connection* Claim(const LinkConnector::Key& key);
  void ServeSockets();
  // True if anything happened.
  bool Progress();
  // Makes progress until `done` gives a result, or nothing happens.
  template <typename Function>
  auto ProgressUntil(Function done) {
    auto result = done();
    for (int round = 0; !result && round < kMostRounds && Progress(); ++round) result = done();
    return result;
  }
  // Ends the link, and lets the peer know.
  void Close(Connection& connection);
  // Fails every link, present or future, and keeps their requests from the program's memory: the
  // worker never progresses again, and an RDMA device loses the registrations.
  void Halt(const absl::Status& cause);
  bool running() const { return halt_cause_.ok(); }

 private:
  static constexpr int kMostRounds = 256;  // Of progress in one call, which must not block.

  struct Peer {
    uint32_t endpoints = 0;               // Created so far.
    std::map<uint32_t, ucp_ep_h> unused;  // For links whose handshakes are late.
  };

  struct Inbox {
    std::vector<std::pair<LinkConnector::Key, Fd>> adopted;
    std::vector<uint64_t> forgotten;
  };

  Worker() = default;
  absl::Status Start(const Endpoint& self);
  template <Packet kPacket>
  absl::Status Handle();

  void TakeInbox();
  void Greet(const LinkConnector::Key& key, Fd socket);
  void Read(Connection& connection);
  absl::Status Handshake(Connection& connection);
  absl::StatusOr<ucp_ep_h> EndpointAt(Peer& peer, uint32_t index, const void* address);
  void CloseSocket(Connection& connection);

  void Run();
  // Returns the milliseconds until the next, and sets `armed` if UCX's descriptor will end them.
  int Tick(bool& armed);
  void ProgressUntilQuiet();
  template <typename Condition>
  void AwaitBriefly(Condition done);
  void Stop();
  static void StopAllAtExit();

  const StdioGuard guard_;  // UCX opens descriptors at any time, on a thread of its own too.
  SpinLock lock_;
  std::unique_ptr<Context> context_;
  ucp_worker_h worker_ = nullptr;
  int events_ = -1;  // UCX's descriptor.
  absl::Status halt_cause_;
  PeerIdentity identity_ = {};  // Its `process` is the worker's id.
  uint64_t host_ = 0;
  std::string address_;
  absl::flat_hash_map<uint32_t, std::unique_ptr<Connection>> connections_;
  uint32_t last_connection_ = 0;
  std::map<uint64_t, Peer> peers_;  // By the id of their worker.
  bool attended_ = false;           // A call has made progress since the thread last looked.
  uint32_t idle_polls_ = 0;
  Fd sockets_;  // An epoll set.
  std::mutex inbox_mutex_;
  Inbox inbox_;
  std::atomic<bool> stopping_{false};
  Fd wake_;  // For those two.
  std::thread thread_;
};

}  // namespace hcclx::transport::ucx
