#include "transport/net/socket.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/log.h"
#include "transport/net/asio.h"
#include "transport/net/congestion.h"

#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>

namespace hcclx::transport {
namespace {

using asio::ip::tcp;
using AnyEndpoint = asio::generic::stream_protocol::endpoint;

// Sockets are made here and not by Asio, which cannot make them close-on-exec atomically.
constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kKeepaliveSeconds = 60;
constexpr int kMostKeepaliveProbes = 127;
constexpr int kMostCalls = 8;

void SetOption(const Fd& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof(value));
}

// A socket of the address's family. `endpoint` becomes the address.
absl::StatusOr<Fd> NewSocket(const Address& address, AnyEndpoint& endpoint) {
  const bool local = !address.local_name.empty();
  const StdioGuard guard;
  error_code error;
  if (local) {
    endpoint = asio::local::stream_protocol::endpoint('\0' + address.local_name.substr(0, 100));
  } else {
    endpoint = tcp::endpoint(asio::ip::make_address(address.ip, error), address.port);
  }
  if (error) return Error(HCCL_E_TCP_CONNECT, '"' + address.ip, "\" is not an IP address");
  Fd fd(socket(endpoint.protocol().family(), SOCK_STREAM | kSocketFlags, 0));
  if (!fd && errno == EAFNOSUPPORT) return Error(HCCL_E_UNAVAIL, "this host has no IPv6");
  if (!fd) return SystemError("cannot create a socket");
  if (local) return fd;
  // On callers too, whose ports a later job may want to listen on. Accepted sockets inherit these.
  SetOption(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  SetOption(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  AvoidBbr(fd);
  // Firewalls forget idle connections. Heartbeats judge the peer, so the kernel is slow to give up.
  SetOption(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(fd, IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveSeconds);
  SetOption(fd, IPPROTO_TCP, TCP_KEEPINTVL, kKeepaliveSeconds);
  SetOption(fd, IPPROTO_TCP, TCP_KEEPCNT, kMostKeepaliveProbes);
  return fd;
}

// Empty for a Unix socket.
Address AddressOf(const Fd& socket, decltype(getsockname) get) {
  tcp::endpoint endpoint;
  socklen_t length = endpoint.capacity();
  if (get(socket.get(), endpoint.data(), &length) != 0) return {};
  if (endpoint.data()->sa_family == AF_UNIX) return {};
  return {.ip = endpoint.address().to_string(), .port = endpoint.port()};
}

void BindSource(const Fd& socket, const std::string& ip) {
  error_code error;
  const tcp::endpoint source(asio::ip::make_address(ip, error), 0);
  if (error || bind(socket.get(), source.data(), source.size()) != 0) {
    Log(LogLevel::kDebug, "cannot call from ", ip, ", so the kernel picks the address");
  }
}

bool WasDropped(const error_code& error) {
  return error == asio::error::eof || error == asio::error::connection_reset ||
         error == asio::error::broken_pipe;
}

awaitable<error_code> Reach(Socket& socket, const AnyEndpoint& endpoint, const Address& address) {
  const bool local = !address.local_name.empty();
  error_code error;
  while (true) {
    co_await socket.async_connect(endpoint, Into(error));
    // A Unix socket whose listener's queue is full stays unconnected, and Asio reports success.
    if (!error && local) socket.remote_endpoint(error);
    if (error != asio::error::not_connected) break;
    co_await Sleep(std::chrono::milliseconds(10));
    if (!socket.is_open()) break;
  }
  if (!error && local && !PeerIsThisUser(socket.fd())) error = asio::error::access_denied;
  // TCP lets a socket connect to itself on an ephemeral port.
  if (!error && LocalAddressOf(socket.fd()).ToString() == address.ToString()) {
    error = asio::error::connection_refused;
  }
  co_return error;
}

// The caller's side of what auth.h describes.
awaitable<error_code> Greet(Socket& socket, Hello hello, Secret secret, bool local) {
  hello.nonce = RandomSecret();
  hello.proof = Prove(Prover::kHello, secret, hello);
  error_code error;
  co_await asio::async_write(socket, asio::buffer(&hello, sizeof(hello)), Into(error));
  if (error || local) co_return error;
  Challenge challenge;
  const size_t got =
      co_await asio::async_read(socket, asio::buffer(&challenge, sizeof(challenge)), Into(error));
  if (got == 0) co_return error;
  if (!SameProof(challenge.proof, Prove(Prover::kListener, secret, hello, challenge.nonce))) {
    co_return error_code(EKEYREJECTED, boost::system::system_category());
  }
  const Proof proof = Prove(Prover::kCaller, secret, hello, challenge.nonce);
  co_await asio::async_write(socket, asio::buffer(proof), Into(error));
  co_return error;
}

// A message with room for two descriptors.
struct FileMessage {
  FileMessage(void* data, size_t bytes) : part{data, bytes} {}

  iovec part;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(2 * sizeof(int))> control{};
  msghdr header = {.msg_iov = &part,
                   .msg_iovlen = 1,
                   .msg_control = control.data(),
                   .msg_controllen = control.size()};
};

}  // namespace

std::string Address::ToString() const {
  if (!local_name.empty()) return absl::StrCat("@", local_name);
  return absl::StrContains(ip, ':') ? absl::StrCat("[", ip, "]:", port)
                                    : absl::StrCat(ip, ":", port);
}

std::string LocalNamePrefix() { return absl::StrCat("hcclx.", geteuid(), "."); }

absl::StatusOr<std::vector<std::string>> Resolve(const std::string& host) {
  const StdioGuard guard;
  asio::io_context context;
  error_code error;
  std::vector<std::string> ips;
  for (const auto& found :
       tcp::resolver(context).resolve(host, "0", tcp::resolver::numeric_service, error)) {
    ips.push_back(found.endpoint().address().to_string());
  }
  if (error) return Error(HCCL_E_TCP_CONNECT, "cannot resolve \"", host, "\": ", error.message());
  return ips;
}

absl::StatusOr<Fd> Listen(const Address& address) {
  AnyEndpoint at;
  HCCLX_ASSIGN_OR_RETURN(Fd fd, NewSocket(address, at));
  if (bind(fd.get(), at.data(), at.size()) == 0 && listen(fd.get(), SOMAXCONN) == 0) return fd;
  if (errno == EADDRINUSE) return Error(HCCL_E_AGAIN, address.ToString(), " is in use");
  if (errno == EADDRNOTAVAIL) {
    return Error(HCCL_E_UNAVAIL, address.ip, " is not an address of this host");
  }
  return SystemError(absl::StrCat("cannot listen on ", address.ToString()));
}

absl::StatusOr<Fd> ListenOnAny(const std::string& ip, std::span<const uint16_t> ports) {
  if (ports.empty()) return Listen({.ip = ip});
  for (const uint16_t port : ports) {
    absl::StatusOr<Fd> fd = Listen({.ip = ip, .port = port});
    if (HcclCodeOf(fd.status()) != HCCL_E_AGAIN) return fd;
    Log(LogLevel::kDebug, fd.status().message(), ", so the next allowed port is tried");
  }
  return Error(HCCL_E_UNAVAIL, "all ", ports.size(), " allowed ports from ", ports.front(),
               " are in use on ", ip, "; widen HCCL_HOST_SOCKET_PORT_RANGE or set it to auto");
}

Fd Accept(const Fd& listener) {
  return Fd::Open([&] { return accept4(listener.get(), nullptr, nullptr, kSocketFlags); });
}

Address LocalAddressOf(const Fd& socket) { return AddressOf(socket, getsockname); }

std::string PeerIpOf(const Fd& socket) {
  return std::string(absl::StripPrefix(AddressOf(socket, getpeername).ip, "::ffff:"));
}

ucred PeerCredentials(const Fd& socket) {
  ucred peer = {.pid = 0, .uid = static_cast<uid_t>(-1)};
  socklen_t length = sizeof(peer);
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  return peer;
}

bool PeerIsThisUser(const Fd& socket) { return PeerCredentials(socket).uid == geteuid(); }

bool SendWithFiles(const Fd& socket, const void* data, size_t bytes, std::span<const int> files) {
  FileMessage message(const_cast<void*>(data), bytes);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(files.size_bytes());
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::ranges::copy(std::as_bytes(files), reinterpret_cast<std::byte*>(CMSG_DATA(rights)));
  if (files.empty()) message.header.msg_controllen = 0;
  return sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) >= 0;
}

ssize_t ReceiveWithFiles(const Fd& socket, void* data, size_t bytes, std::vector<Fd>& files) {
  FileMessage message(data, bytes);
  const StdioGuard guard;
  const ssize_t got = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
  if (got <= 0) return got;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&message.header)) {
    std::vector<int> numbers((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(numbers.data(), CMSG_DATA(rights), numbers.size() * sizeof(int));
    for (const int number : numbers) files.emplace_back(number);
  }
  if ((message.header.msg_flags & MSG_CTRUNC) == 0) return got;
  errno = EMFILE;
  return -1;
}

bool IsLocalFault(const absl::Status& status) {
  return HcclCodeOf(status) == HCCL_E_SYSCALL || HcclCodeOf(status) == HCCL_E_OOM;
}

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

awaitable<absl::Status> Connect(Socket& socket, ConnectRequest connector) {
  const Address& address = connector.address;
  const bool local = !address.local_name.empty();
  error_code error;
  // A crowded listener drops a caller that is slow to greet. One that has gone refuses the next
  // call.
  for (int call = 0; call < kMostCalls; ++call) {
    socket.Reset();
    AnyEndpoint endpoint;
    absl::StatusOr<Fd> fd = NewSocket(address, endpoint);
    if (!fd.ok()) co_return fd.status();
    if (!local && !connector.source_ip.empty()) BindSource(*fd, connector.source_ip);
    socket.Reset(*std::move(fd));
    error = co_await Reach(socket, endpoint, address);
    if (!error) error = co_await Greet(socket, connector.hello, connector.secret, local);
    if (!WasDropped(error) || !socket.is_open()) break;
  }
  if (!error) co_return absl::OkStatus();
  if (error.value() == EKEYREJECTED) {
    co_return Error(HCCL_E_PARA, address.ToString(), " refused a call from ",
                    LocalAddressOf(socket.fd()).ip, ", or belongs to another job");
  }
  const bool gone = error == asio::error::connection_refused || WasDropped(error);
  co_return Error(gone ? HCCL_E_NOT_FOUND : HCCL_E_TCP_CONNECT, "cannot connect to ",
                  address.ToString(), ": ", error.message());
}

}  // namespace hcclx::transport
