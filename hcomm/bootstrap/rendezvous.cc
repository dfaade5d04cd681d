#include "hcomm/bootstrap/rendezvous.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <thread>

#include "absl/strings/str_join.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/text.h"
#include "hcomm/bootstrap/host_address.h"
#include "hcomm/bootstrap/identity.h"
#include "hcomm/bootstrap/rendezvous_client.h"
#include "hcomm/bootstrap/rendezvous_server.h"

namespace hcclx::bootstrap {
namespace {

// Long enough for the previous job's rendezvous, or a passing connection, to free the address.
constexpr Duration kAwaitAddress = std::chrono::seconds(3);
constexpr Duration kResolveEvery = std::chrono::milliseconds(250);

// The start of an HcclRootInfo. Its last 8 bytes are a checksum of all the others.
struct RootInfo {
  static constexpr uint32_t kVersion = 2;

  std::array<char, 64> ip;  // First, as hccl_test reads it there.
  uint32_t version;
  uint32_t port;
  uint64_t id;
  uint64_t host;
  transport::Secret secret;
};
constexpr size_t kChecksumOffset = sizeof(HcclRootInfo) - sizeof(uint64_t);

uint64_t ChecksumOf(const HcclRootInfo& info) {
  return StableHash({info.internal, kChecksumOffset});
}

transport::Address LocalAddress(uint64_t id) {
  return {.local_name = absl::StrCat(transport::LocalNamePrefix(), "rendezvous.", absl::Hex(id))};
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
    for (transport::Address address : request.addresses) {
      if (request.beside_server) address.ip = EveryAddress(address.ip);
      listener = transport::Listen(address);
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

// A pod's name resolves only once the pod is ready.
absl::StatusOr<std::vector<std::string>> AddressesOf(const std::string& host, Deadline deadline) {
  for (bool first = true;; first = false) {
    absl::StatusOr<std::vector<std::string>> ips = transport::Resolve(host);
    if (ips.ok()) return ips;
    // A container often lacks an entry for its own name, which the other hosts know.
    if (host == HostName()) {
      Log(LogLevel::kDebug, ips.status().message(), "; it is this host's name, so using loopback");
      return std::vector<std::string>{"127.0.0.1"};
    }
    if (Clock::now() + kResolveEvery > deadline) {
      return Error(HCCL_E_TCP_CONNECT, ips.status().message(), ", within HCCL_CONNECT_TIMEOUT",
                   "; set HCCLX_ROOT_ADDR to an address of rank 0's host, on every rank");
    }
    if (first) Log(LogLevel::kWarning, ips.status().message(), "; trying again");
    std::this_thread::sleep_for(kResolveEvery);
  }
}

// Without a token, whoever has the rank table knows the secret. Then only the table's hosts may
// join, and rank 0's, whose address the user may have overridden.
std::optional<std::vector<std::string>> AllowedIps(const RendezvousSpec& rendezvous,
                                                   const JoinRequest& request,
                                                   const Settings& settings) {
  if (!settings.job_token.empty() || rendezvous.host_ips.empty()) return settings.whitelist;
  std::vector<std::string> ips = rendezvous.host_ips;
  for (const transport::Address& address : request.addresses) {
    ips.push_back(address.ip);
    if (IsLoopback(address.ip)) ips.emplace_back("127.0.0.1");
  }
  std::erase_if(ips, [&](const std::string& ip) {
    return settings.whitelist && std::ranges::count(*settings.whitelist, ip) == 0;
  });
  return ips;
}

// Other users can list socket names, so these must not give the secret away.
uint64_t PublicId(const transport::Secret& secret, absl::string_view text) {
  uint64_t id = 0;
  std::memcpy(&id, transport::Hmac(secret, text).data(), sizeof(id));
  return id;
}

}  // namespace

absl::Status CreateRootInfo(const Settings& settings, HcclRootInfo& info) {
  RaiseDescriptorLimit();
  HCCLX_ASSIGN_OR_RETURN(const std::string ip, ChooseHostAddress(settings));
  RootInfo root = {.version = RootInfo::kVersion,
                   .id = RandomId(),
                   .host = StableHash(HostId()),
                   .secret = transport::RandomSecret()};
  ip.copy(root.ip.data(), root.ip.size() - 1);
  std::vector<Fd> listeners(2);
  HCCLX_ASSIGN_OR_RETURN(listeners[0], transport::ListenOnAny(ip, settings.listen_ports));
  HCCLX_ASSIGN_OR_RETURN(listeners[1], transport::Listen(LocalAddress(root.id)));
  root.port = transport::LocalAddressOf(listeners[0]).port;
  ServeRendezvous(root.id, std::move(listeners), {root.secret, settings.whitelist},
                  settings.connect_timeout);

  info = {};
  std::memcpy(info.internal, &root, sizeof(root));
  const uint64_t checksum = ChecksumOf(info);
  std::memcpy(info.internal + kChecksumOffset, &checksum, sizeof(checksum));
  return absl::OkStatus();
}

absl::StatusOr<BootstrapResult> JoinByRootInfo(const HcclRootInfo& info, uint32_t rank,
                                               uint32_t size, int32_t device,
                                               const Settings& settings, JoinOptions options) {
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
  RaiseDescriptorLimit();
  JoinRequest request = {
      .addresses = {{.ip = root.ip.data(), .port = static_cast<uint16_t>(root.port)}},
      .secret = root.secret,
      .local_ip = root.ip.data(),
      .server_is_running = true,
      .rank = rank,
      .size = size,
      .device = device,
      .options = std::move(options)};
  // A clone of rank 0's machine has its id but not its socket, and goes on to the TCP address.
  if (root.host == StableHash(HostId())) {
    request.addresses.insert(request.addresses.begin(), LocalAddress(root.id));
  }
  absl::StatusOr<BootstrapResult> bootstrap = JoinRendezvous(request, settings);
  EndRendezvous(root.id, bootstrap.status());
  return bootstrap;
}

absl::StatusOr<BootstrapResult> JoinBySpec(const RendezvousSpec& rendezvous, int32_t device,
                                           const Settings& settings) {
  const bool unnumbered = rendezvous.rank == RendezvousSpec::kAnyRank;
  HCCLX_RETURN_IF_ERROR(CheckPlace(unnumbered ? 0 : rendezvous.rank, rendezvous.size));
  RaiseDescriptorLimit();
  JoinRequest request = {
      .secret = transport::Hmac({}, absl::StrCat(rendezvous.job, "\n", settings.job_token)),
      .local_ip = "127.0.0.1",
      .rank = rendezvous.rank,
      .size = rendezvous.size,
      .device = device,
      .server_label = rendezvous.server,
      .job_ids = rendezvous.job_ids};
  const uint64_t job =
      PublicId(request.secret, absl::StrCat(absl::StrJoin(rendezvous.job_ids, "\n"), "\n",
                                            rendezvous.host, " ", rendezvous.port));
  if (!unnumbered && rendezvous.size > 1) {
    request.lock_name =
        absl::StrCat(transport::LocalNamePrefix(), "lock.", absl::Hex(job), ".", rendezvous.rank);
  }
  if (rendezvous.host.empty()) {
    request.addresses = {LocalAddress(job)};
  } else {
    HCCLX_ASSIGN_OR_RETURN(const std::vector<std::string> ips,
                           AddressesOf(rendezvous.host, request.since + settings.connect_timeout));
    // Loopback reaches no other host.
    if (settings.job_token.empty() && (!IsLoopback(rendezvous.own_ip) || IsLoopback(ips.front()))) {
      request.source_ip = rendezvous.own_ip;
    }
    for (const std::string& ip : ips) request.addresses.push_back({"", ip, rendezvous.port});
    request.beside_server = std::ranges::all_of(ips, IsLoopback) && !IsLoopback(rendezvous.host) &&
                            rendezvous.host != "localhost";
  }

  const uint64_t id = RandomId();
  if (unnumbered ? rendezvous.hosts : rendezvous.rank == 0) {
    std::vector<Fd> listeners(1);
    HCCLX_ASSIGN_OR_RETURN(listeners[0], ListenAt(request));
    ServeRendezvous(id, std::move(listeners),
                    {request.secret, AllowedIps(rendezvous, request, settings)},
                    settings.connect_timeout, rendezvous.size, rendezvous.job_ids);
  }
  absl::StatusOr<BootstrapResult> bootstrap = JoinRendezvous(request, settings);
  EndRendezvous(id, bootstrap.status());
  return bootstrap;
}

}  // namespace hcclx::bootstrap
