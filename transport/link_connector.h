// Gives the two ends of a link their socket, on the service thread: the lower rank dials, and the
// higher one accepts.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <tuple>

#include "transport/net/reactor.h"
#include "transport/net/socket.h"

namespace hcclx {

class Gpu;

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
  uint16_t lane;
  size_t slot_bytes;   // The largest payload.
  Gpu* gpu = nullptr;  // If set, payloads are in memory that this card works on.

  bool dials() const { return self.rank < peer.rank; }
};

class LinkConnector {
 public:
  LinkConnector(Reactor& reactor, const Secret& secret) : reactor_(reactor), secret_(secret) {}

  // The socket once it is there, and an empty Fd before.
  absl::StatusOr<Fd> Poll(const LinkSpec& spec, const Address& address);
  void Add(const Hello& hello, absl::StatusOr<Fd> socket);
  // Closes what a communicator never claimed.
  void Forget(uint64_t communicator);

 private:
  Reactor& reactor_;
  const Secret secret_;
  std::mutex mutex_;
  std::map<std::tuple<uint64_t, uint64_t, uint16_t>, absl::StatusOr<Fd>> sockets_;
};

}  // namespace hcclx
