// Connects a rank's data links on its service thread, so that either end can open a link while the
// other's program does something else.
//
// The end that needs a link first dials. For shared memory it sends the size and its arena, and the
// other end answers with its own arena and the link's memory. A link is in one of these states:
//
//   unknown -> dialing -> done      this end asked, and the peer agreed or failed
//   unknown -> accepting -> done    the peer asked
//   dialing -> accepting -> done    both asked, and this end has the higher rank
//
// Any other request is answered "crossed", and its sender waits for the one that is on its way. So
// both ends keep the same connection. An end leaves "unknown" before it answers, so it never dials
// a peer that has opened the link, sent and gone. Threads of one process skip the sockets.
//
// A TCP link that has been closed starts again from "unknown", in its next generation.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "device/gpu.h"
#include "transport/net/reactor.h"
#include "transport/net/socket.h"
#include "transport/tcp/socket_cache.h"

namespace hcclx::transport {

class Mapping;
class PeerArena;

// Where a rank of the job is.
struct Endpoint {
  uint32_t rank = 0;
  std::string server;    // As the rank table has it.
  std::string host_id;   // Equal where Unix sockets reach.
  uint64_t process = 0;  // Equal for threads of one process.
  Address local;
  Address network;
};

struct LinkSpec {
  const Endpoint& self;
  const Endpoint& peer;
  uint64_t communicator;
  uint16_t traffic_class;
  size_t slot_bytes;           // The largest payload.
  device::Gpu* gpu = nullptr;  // If set, payloads are in memory that this GPU works on.
};

// What one end of a link gets: a TCP socket, or the rest.
struct LinkResources {
  Fd socket;
  size_t shared_bytes = 0;
  std::shared_ptr<Mapping> memory;
  std::shared_ptr<PeerArena> peer_arena;  // Null between threads.
  int peer_pid = 0;
};

class LinkConnector {
 public:
  // Called on the service thread when this rank lacks the descriptors or the memory for a link.
  using OnExhausted = std::function<void(uint64_t communicator, const absl::Status&)>;

  using Key = LinkKey;

  // A transport that goes on with a handshake of its own, even before this end opens the link. It
  // gets the socket of each link whose traffic class has kOwnedClass, and Poll never gives that.
  class SocketOwner {
   public:
    virtual ~SocketOwner() = default;
    virtual void Adopt(const Key& key, Fd socket) = 0;
    virtual void Forget(uint64_t communicator) = 0;
  };
  static constexpr uint16_t kOwnedClass = 0x100;

  LinkConnector(Reactor& reactor, const Endpoint& self, const Secret& secret,
                OnExhausted on_exhausted);
  ~LinkConnector();

  // Starts to connect, and gives the result once. With no `shared_bytes` the link is over TCP,
  // and its socket goes to the cache or to the owner instead.
  absl::StatusOr<std::optional<LinkResources>> Poll(const LinkSpec& spec, size_t shared_bytes,
                                                    uint32_t generation = 0);
  // Takes a peer's call, on the service thread.
  void Accept(const Hello& hello, const Endpoint& peer, Fd socket);
  // Closes what a communicator never claimed.
  void Forget(uint64_t communicator);
  SocketCache& socket_cache() { return socket_cache_; }
  SocketOwner* owner();
  // The first one stays.
  void SetOwner(std::unique_ptr<SocketOwner> owner);

 private:
  enum class State : uint8_t { kDialing, kAccepting, kDone };
  struct Entry {
    State state;
    absl::StatusOr<std::optional<LinkResources>> result = std::nullopt;
    uint32_t generation = 0;
  };
  struct Protocol;

  absl::Status ConnectThread(const LinkSpec& spec, size_t shared_bytes);
  // Does nothing if the link has left `state` or `generation`.
  void Finish(const Key& key, uint32_t generation, State state,
              absl::StatusOr<LinkResources> result);
  void HandToOwner(const Key& key, Entry& link);

  Reactor& reactor_;
  const Endpoint& self_;
  const Secret secret_;
  const OnExhausted on_exhausted_;
  SocketCache socket_cache_;
  std::mutex mutex_;
  std::map<Key, Entry> links_;
  std::unique_ptr<SocketOwner> owner_;
};

}  // namespace hcclx::transport
