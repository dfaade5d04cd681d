// Gives the two ends of a link their socket: the lower rank dials, and the higher one claims the
// connection that its gate has parked here.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>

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

class Switchboard {
 public:
  explicit Switchboard(const Secret& secret) : secret_(secret) {}

  const Secret& secret() const { return secret_; }

  void Park(const Hello& hello, Fd socket);
  Fd Claim(const LinkSpec& spec);
  // Closes what a communicator never claimed.
  void Forget(uint64_t communicator);

 private:
  const Secret secret_;
  std::mutex mutex_;
  std::map<std::tuple<uint64_t, uint64_t, uint16_t>, Fd> parked_;
};

// One end's attempt to get its socket.
class Line {
 public:
  Line(Switchboard& switchboard, const LinkSpec& spec, const Address& peer_address);

  // The socket once it is there, and an empty Fd before.
  absl::StatusOr<Fd> Poll();

 private:
  Switchboard& switchboard_;
  LinkSpec spec_;
  std::optional<Dialer> dialer_;
};

}  // namespace hcclx
