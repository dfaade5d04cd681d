// Non-blocking sockets.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/fd.h"
#include "base/status.h"
#include "transport/net/auth.h"

namespace hcclx::transport {

// An abstract Unix socket if `local_name` is set, which leaves no file behind; otherwise TCP.
struct Address {
  std::string local_name;
  std::string ip;
  uint16_t port = 0;

  std::string ToString() const;
};

// The prefix of this user's abstract socket names.
std::string LocalNamePrefix();

// The IP literals that a name or a literal stands for.
absl::StatusOr<std::vector<std::string>> Resolve(const std::string& host);

// Port 0 is any free port. HCCL_E_AGAIN if the address is taken, HCCL_E_UNAVAIL if it is not ours.
absl::StatusOr<Fd> Listen(const Address& address);
// On the first free one of `ports`, or on any port if there are none.
absl::StatusOr<Fd> ListenOnAny(const std::string& ip, std::span<const uint16_t> ports);

// Empty if there is no connection to accept, or with errno set.
Fd Accept(const Fd& listener);

Address LocalAddressOf(const Fd& socket);
std::string PeerIpOf(const Fd& socket);
bool PeerIsThisUser(const Fd& socket);
ucred PeerCredentials(const Fd& socket);

// Sends a short message whole, with up to two descriptors. False, with errno set, if it cannot.
bool SendWithFiles(const Fd& socket, const void* data, size_t bytes, std::span<const int> files);
// As recv. Fails with EMFILE if there was no room for the descriptors.
ssize_t ReceiveWithFiles(const Fd& socket, void* data, size_t bytes, std::vector<Fd>& files);

// Whether a socket or a link failed for lack of this process's descriptors or memory, and not
// because of the peer or the network.
bool IsLocalFault(const absl::Status& status);

// True after a call that only has to be repeated later.
bool WouldBlock();

// Whom to call, and how to greet them.
struct ConnectRequest {
  Address address;
  Hello hello;
  Secret secret{};
  std::string source_ip;  // Optional, and ignored if this host cannot call from there.
};

}  // namespace hcclx::transport
