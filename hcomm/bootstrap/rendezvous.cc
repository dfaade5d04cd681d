#include "hcomm/bootstrap/rendezvous.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "base/hash.h"
#include "base/text.h"
#include "hcomm/bootstrap/host_address.h"
#include "hcomm/bootstrap/identity.h"
#include "hcomm/bootstrap/rendezvous_client.h"
#include "hcomm/bootstrap/rendezvous_server.h"

namespace hcclx {
namespace {

// Long enough for the previous job's rendezvous, or a passing connection, to free the address.
constexpr Duration kAwaitAddress = std::chrono::seconds(3);

// The start of an HcclRootInfo. Its last 8 bytes are a checksum of all the others.
struct RootInfo {
  static constexpr uint32_t kVersion = 1;

  std::array<char, 64> ip;  // First, as hccl_test reads it there.
  uint32_t version;
  uint32_t port;
  uint64_t id;
  uint64_t host;
  Secret secret;
};
constexpr size_t kChecksumOffset = sizeof(HcclRootInfo) - sizeof(uint64_t);

uint64_t ChecksumOf(const HcclRootInfo& info) {
  return StableHash({info.internal, kChecksumOffset});
}

Address LocalAddress(uint64_t id) {
  return {.local_name = absl::StrCat(LocalNamePrefix(), "meeting.", absl::Hex(id))};
}

absl::Status CheckPlace(uint32_t rank, uint32_t size) {
  if (size == 0 || size > kMaxTableRanks) {
    return Error(HCCL_E_PARA, "a job has 1 to ", kMaxTableRanks, " ranks, not ", size);
  }
  if (rank < size) return absl::OkStatus();
  return Error(HCCL_E_PARA, "rank ", rank, " is not below the number of ranks, ", size);
}

absl::StatusOr<Fd> ListenAt(const JoinRequest& request) {
  const Deadline deadline = After(kAwaitAddress);
  while (true) {
    absl::StatusOr<Fd> listener;
    for (Address address : request.addresses) {
      if (request.beside_server) address.ip = EveryAddress(address.ip);
      listener = Listen(address);
      if (HcclCodeOf(listener.status()) != HCCL_E_UNAVAIL) break;
    }
    const absl::Status& status = listener.status();
    if (HcclCodeOf(status) == HCCL_E_UNAVAIL) {
      return Error(HCCL_E_UNAVAIL, "rank 0 cannot host the rendezvous: ", status.message(),
                   "; set HCCLX_ROOT_ADDR to an address of rank 0's host, on every rank");
    }
    if (HcclCodeOf(status) != HCCL_E_AGAIN) return listener;
    if (Clock::now() >= deadline) {
      return Error(HCCL_E_UNAVAIL, "rank 0 cannot host the rendezvous: ", status.message(),
                   ", by a duplicate rank 0 or by another job; give this job its own ",
                   request.addresses[0].port == 0 ? "HCCLX_JOB_TOKEN"
                                                  : "port, as in HCCLX_ROOT_ADDR=HOST:PORT");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

absl::StatusOr<std::vector<std::string>> AddressesOf(const std::string& host) {
  absl::StatusOr<std::vector<std::string>> ips = Resolve(host);
  if (ips.ok()) return ips;
  // A container often lacks an entry for its own name, which the other hosts know.
  if (host == HostName()) return std::vector<std::string>{"127.0.0.1"};
  return Error(HCCL_E_TCP_CONNECT, ips.status().message(),
               "; set HCCLX_ROOT_ADDR to an address of rank 0's host, on every rank");
}

}  // namespace

absl::Status CreateRootInfo(const Settings& settings, HcclRootInfo& info) {
  HCCLX_ASSIGN_OR_RETURN(const std::string ip, ChooseHostAddress(settings));
  RootInfo root = {.version = RootInfo::kVersion,
                   .id = RandomId(),
                   .host = StableHash(HostId()),
                   .secret = {RandomId(), RandomId()}};
  ip.copy(root.ip.data(), root.ip.size() - 1);
  std::vector<Fd> listeners(2);
  HCCLX_ASSIGN_OR_RETURN(listeners[0], ListenOnAny(ip, settings.listen_ports));
  HCCLX_ASSIGN_OR_RETURN(listeners[1], Listen(LocalAddress(root.id)));
  root.port = LocalAddressOf(listeners[0]).port;
  ServeRendezvous(root.id, std::move(listeners), {root.secret, settings.whitelist},
                  settings.connect_timeout);

  info = {};
  std::memcpy(info.internal, &root, sizeof(root));
  const uint64_t checksum = ChecksumOf(info);
  std::memcpy(info.internal + kChecksumOffset, &checksum, sizeof(checksum));
  return absl::OkStatus();
}

absl::StatusOr<Seat> JoinByRootInfo(const HcclRootInfo& info, uint32_t rank, uint32_t size,
                                    int32_t device, const Settings& settings) {
  HCCLX_RETURN_IF_ERROR(CheckPlace(rank, size));
  RootInfo root{};
  uint64_t checksum = 0;
  std::memcpy(&root, info.internal, sizeof(root));
  std::memcpy(&checksum, info.internal + kChecksumOffset, sizeof(checksum));
  if (checksum != ChecksumOf(info) || root.version != RootInfo::kVersion) {
    return Error(HCCL_E_PARA, "the root info is truncated, damaged or from another library; copy ",
                 "all ", sizeof(info), " bytes that HcclGetRootInfo wrote");
  }
  root.ip.back() = '\0';
  const Address address =
      root.host == StableHash(HostId())
          ? LocalAddress(root.id)
          : Address{.ip = root.ip.data(), .port = static_cast<uint16_t>(root.port)};
  absl::StatusOr<Seat> seat = JoinRendezvous({.addresses = {address},
                                              .secret = root.secret,
                                              .local_ip = root.ip.data(),
                                              .server_is_running = true,
                                              .rank = rank,
                                              .size = size,
                                              .device = device},
                                             settings);
  EndRendezvous(root.id);
  return seat;
}

absl::StatusOr<Seat> JoinMeeting(const Meeting& meeting, int32_t device, const Settings& settings) {
  const bool unnumbered = meeting.rank == Meeting::kAnyRank;
  HCCLX_RETURN_IF_ERROR(CheckPlace(unnumbered ? 0 : meeting.rank, meeting.size));
  const std::string key = absl::StrCat(meeting.job, "\n", settings.job_token);
  JoinRequest request = {.secret = {StableHash(key, 1), StableHash(key, StableHash(key))},
                         .local_ip = "127.0.0.1",
                         .rank = meeting.rank,
                         .size = meeting.size,
                         .device = device,
                         .server_label = meeting.server};
  if (meeting.host.empty()) {
    request.addresses = {LocalAddress(StableHash(key))};
  } else {
    HCCLX_ASSIGN_OR_RETURN(const std::vector<std::string> ips, AddressesOf(meeting.host));
    for (const std::string& ip : ips) request.addresses.push_back({"", ip, meeting.port});
    request.beside_server = std::ranges::all_of(ips, IsLoopback) && !IsLoopback(meeting.host) &&
                            meeting.host != "localhost";
  }

  const uint64_t id = RandomId();
  if (unnumbered ? meeting.hosts : meeting.rank == 0) {
    std::vector<Fd> listeners(1);
    HCCLX_ASSIGN_OR_RETURN(listeners[0], ListenAt(request));
    ServeRendezvous(id, std::move(listeners), {request.secret, settings.whitelist},
                    settings.connect_timeout);
  }
  absl::StatusOr<Seat> seat = JoinRendezvous(request, settings);
  EndRendezvous(id);
  return seat;
}

}  // namespace hcclx
