#include "hcomm/bootstrap/rendezvous_client.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/cpu_quota.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/text.h"
#include "hcomm/bootstrap/host_address.h"
#include "hcomm/bootstrap/identity.h"
#include "hcomm/bootstrap/rendezvous.pb.h"
#include "hcomm/context/context.h"
#include "transport/net/framed_connection.h"
#include "transport/transport.h"

namespace hcclx::bootstrap {
namespace {

using std::chrono_literals::operator""ms;

constexpr Duration kLongestRetryPause = 100ms;
constexpr Duration kTryAnAddressFor = 3000ms;
constexpr Duration kAwaitMissingList = 1000ms;
constexpr Duration kAwaitLockHolder = 1000ms;

void CountRanksPerCore(const wire::PeerTable& heard, PeerTable& peer_table) {
  struct Load {
    cpu_set_t cpus{};
    int ranks = 0;
  };
  std::map<std::string, Load> machines;
  std::map<std::pair<std::string, uint64_t>, int> ranks_in_group;
  for (const wire::Member& member : heard.members()) {
    cpu_set_t cpus{};
    std::memcpy(&cpus, member.cpus().data(), std::min(member.cpus().size(), sizeof(cpus)));
    Load& load = machines[member.machine_id()];
    CPU_OR(&load.cpus, &load.cpus, &cpus);
    ++load.ranks;
    ++ranks_in_group[{member.machine_id(), member.cpu_group()}];
  }
  for (int rank = 0; rank < heard.members_size(); ++rank) {
    const wire::Member& member = heard.members(rank);
    const Load& load = machines[member.machine_id()];
    // No core at all means a machine too large for cpu_set_t.
    const int cores = CPU_COUNT(&load.cpus);
    double ranks_per_core = cores == 0 ? 1 : static_cast<double>(load.ranks) / cores;
    if (member.cpu_quota() > 0) {
      const int sharing = ranks_in_group[{member.machine_id(), member.cpu_group()}];
      ranks_per_core = std::max(ranks_per_core, sharing / member.cpu_quota());
    }
    peer_table.most_ranks_per_core = std::max(peer_table.most_ranks_per_core, ranks_per_core);
    if (rank == static_cast<int>(peer_table.rank))
      peer_table.oversubscribed_here = ranks_per_core > 1;
  }
}

class Client {
 public:
  Client(const JoinRequest& request, const config::Settings& settings)
      : request_(request), settings_(settings) {}

  absl::StatusOr<BootstrapResult> Run() {
    TakeLock();
    // A holder that is itself still joining answers late, and the rendezvous sees both ranks.
    if (lock_holder_) {
      reactor_.After(kAwaitLockHolder, [this] { StartCalling(); });
    } else {
      StartCalling();
    }
    reactor_.After(settings_.connect_timeout - (Clock::now() - request_.since),
                   [this] { OnTimeout(); });
    reactor_.Run();
    HCCLX_RETURN_IF_ERROR(outcome_);
    return std::move(bootstrap_);
  }

 private:
  void Finish(absl::Status outcome) {
    outcome_ = std::move(outcome);
    reactor_.Stop();
  }

  void TakeLock() {
    if (request_.lock_name.empty()) return;
    const transport::Address address = {.local_name = request_.lock_name};
    absl::StatusOr<Fd> lock = transport::Listen(address);
    if (lock.ok()) bootstrap_.rank_lock = std::move(*lock);
    // Any other failure recurs when this rank joins, where the others hear of it.
    if (HcclCodeOf(lock.status()) != HCCL_E_AGAIN) return;
    const auto introduce = [this](transport::FramedConnection& holder) {
      // One process may make several communicators from one table.
      if (transport::PeerCredentials(holder.socket()).pid == getpid()) {
        lock_holder_.reset();
        return StartCalling();
      }
      holder.Send(absl::StrCat("pid ", getpid()));
    };
    lock_holder_ = transport::FramedConnection::Dial(
        reactor_, {address, {.purpose = transport::Hello::kDuplicate}},
        {.on_frame =
             [this](transport::FramedConnection&, const std::string& cause) {
               Finish(Error(HCCL_E_PARA, Printable(cause)));
             },
         .on_close =
             [this](transport::FramedConnection&, const absl::Status&) {
               reactor_.After(kLongestRetryPause, [this] { TakeLock(); });
             },
         .on_connect = introduce});
  }

  void StartCalling() {
    if (calls_ == 0) Call();
  }

  void Call() {
    address_ = &request_.addresses[calls_++ % request_.addresses.size()];
    connection_ = transport::FramedConnection::Dial(
        reactor_,
        {*address_,
         {.purpose = transport::Hello::kRendezvous},
         request_.secret,
         request_.source_ip},
        {.on_frame = [this](transport::FramedConnection&,
                            const std::string& frame) { OnFrame(frame); },
         .on_close = [this](transport::FramedConnection&, const absl::Status& why) { HungUp(why); },
         .on_connect = [this](transport::FramedConnection&) { Join(); }});
    if (request_.addresses.size() == 1 || request_.server_is_running) return;
    reactor_.After(kTryAnAddressFor, [this, call = std::weak_ptr(connection_)] {
      if (!call.expired() && host_.empty()) Call();
    });
  }

  void HungUp(const absl::Status& why) {
    connection_.reset();
    if (!host_.empty()) return Finish(Error(HCCL_E_REMOTE, host_, " died during start-up"));
    if (!why.ok()) last_failure_ = std::string(why.message());
    if (transport::IsLocalFault(why)) return Finish(why);
    if (HcclCodeOf(why) == HCCL_E_PARA) return Finish(Refused(why.message()));
    if (request_.server_is_running && HcclCodeOf(why) == HCCL_E_NOT_FOUND) {
      if (address_ != &request_.addresses.back()) {
        Log(LogLevel::kDebug, last_failure_,
            "; trying TCP, as this host may be a clone of rank 0's");
        return Call();
      }
      return Finish(Error(HCCL_E_TCP_CONNECT, last_failure_,
                          ": the process that made the root info, usually rank 0, has exited, or "
                          "this root info was already used; call HcclGetRootInfo once for each "
                          "communicator"));
    }
    reactor_.After(std::min<Duration>(calls_ * 1ms, kLongestRetryPause), [this] { Call(); });
  }

  absl::Status Refused(absl::string_view detail) const {
    return Error(HCCL_E_PARA, "the rendezvous turned this rank away: ", detail,
                 ". All ranks need the same rank table, HCCLX_JOB_TOKEN and hcclx version, and a ",
                 "host in HCCL_WHITELIST_FILE if there is one. To call from an address that the ",
                 "rank table does not give, set HCCLX_JOB_TOKEN on every rank");
  }

  absl::StatusOr<std::string> AddressToListenOn() const {
    const std::string from = transport::LocalAddressOf(connection_->socket()).ip;
    if (from.empty()) return request_.local_ip;
    if (!settings_.if_ip.empty()) return settings_.if_ip;
    if (request_.beside_server) return PreferHostAddress(settings_, EveryAddress(from));
    return IsLoopback(from) ? from : PreferHostAddress(settings_, from);
  }

  absl::Status OpenListeners(wire::Member& member) {
    if (!bootstrap_.local_listener) {
      HCCLX_ASSIGN_OR_RETURN(bootstrap_.local_listener,
                             transport::Listen({.local_name = local_name_}));
    }
    HCCLX_ASSIGN_OR_RETURN(const std::string ip, AddressToListenOn());
    if (ip != EveryAddress(ip)) member.set_ip(ip);
    network_listener_ = Fd();  // An earlier attempt's may hold the only port.
    network_listener_ = transport::ListenOnAny(ip, settings_.listen_ports);
    if (network_listener_.ok()) member.set_port(transport::LocalAddressOf(*network_listener_).port);
    // Most jobs will not need a port, so the lack of one waits until the peer table shows this one
    // does.
    return transport::IsLocalFault(network_listener_.status()) ? network_listener_.status()
                                                               : absl::OkStatus();
  }

  void Join() {
    cpu_set_t cpus{};
    sched_getaffinity(0, sizeof(cpus), &cpus);
    wire::Rendezvous message;
    wire::Join& join = *message.mutable_join();
    join.set_rank(request_.rank);
    join.set_size(request_.size);
    wire::Member& member = *join.mutable_member();
    member.set_host_name(HostName());
    // Machines that were restored from one snapshot differ only in their addresses.
    const std::string from = transport::LocalAddressOf(connection_->socket()).ip;
    member.set_host_id(absl::StrCat(HostId(), "/", IsLoopback(from) ? "" : from));
    member.set_machine_id(MachineId());
    member.set_pid(getpid());
    member.set_process(ProcessId());
    member.set_device(request_.device);
    member.set_server(request_.server_label);
    member.set_local_name(local_name_);
    member.set_cpus(&cpus, sizeof(cpus));
    member.set_buffer_bytes(settings_.buffer_bytes);
    member.set_transport(settings_.transport);
    if (const std::optional<CpuQuota> quota = ReadCpuQuota()) {
      member.set_cpu_quota(quota->cores);
      member.set_cpu_group(quota->group);
    }
    member.set_on_gpu(context::DevicesAreGpus());
    for (const std::string& id : request_.job_ids) join.add_job_ids(id);
    if (const absl::Status opened = OpenListeners(member); !opened.ok()) {
      join.mutable_failure()->set_code(HcclCodeOf(opened));
      join.mutable_failure()->set_text(std::string(opened.message()));
    }
    connection_->Send(message.SerializeAsString());
  }

  void OnFrame(const std::string& frame) {
    wire::Rendezvous message;
    if (frame.empty() || !message.ParseFromString(frame)) {
      return Finish(Refused(address_->ToString() + " refused the call"));
    }
    if (message.has_host()) {
      host_ = Printable(message.host());
      Log(LogLevel::kInfo, "waiting for the other ranks at ", address_->ToString(), " with ",
          host_);
    }
    if (message.has_peer_table()) Finish(AcceptPeerTable(message.peer_table()));
    if (message.has_failure()) {
      const int32_t code = message.failure().code();
      Finish(
          Error(code > 0 && code < HCCL_E_RESERVED ? static_cast<HcclResult>(code) : HCCL_E_NETWORK,
                Printable(message.failure().text())));
    }
  }

  void OnTimeout() {
    const std::string limit =
        absl::StrCat(" within ", Seconds(settings_.connect_timeout), " s (HCCL_CONNECT_TIMEOUT)");
    if (host_.empty()) {
      const auto print = [](std::string* out, const transport::Address& address) {
        out->append(address.ToString());
      };
      return Finish(
          Error(HCCL_E_TIMEOUT, "rank 0 did not answer", limit, " at ",
                absl::StrJoin(request_.addresses, ", ", print), ": ", last_failure_,
                request_.server_is_running
                    ? "; it is stopped or cut off, or should set HCCL_SOCKET_IFNAME or HCCL_IF_IP"
                    : "; start it with the same rank table, job id and HCCLX_JOB_TOKEN, or raise "
                      "the limit"));
    }
    wire::Rendezvous message;
    message.set_out_of_time(true);
    connection_->Send(message.SerializeAsString());
    reactor_.After(kAwaitMissingList, [this, limit] {
      Finish(Error(HCCL_E_TIMEOUT, host_, " did not answer", limit, "; it is stopped or cut off"));
    });
  }

  absl::Status AcceptPeerTable(const wire::PeerTable& heard) {
    PeerTable& peer_table = bootstrap_.peer_table;
    const auto self = std::ranges::find(heard.members(), local_name_, &wire::Member::local_name);
    if (self == heard.members().end() || heard.salt().size() != sizeof(transport::Nonce) ||
        heard.members_size() != static_cast<int>(request_.size)) {
      return Error(HCCL_E_NETWORK, "the rendezvous sent a malformed peer table");
    }
    peer_table.rank = self - heard.members().begin();
    peer_table.job = heard.job();
    peer_table.round_trip = std::chrono::microseconds(heard.round_trip_us());
    peer_table.secret = transport::Hmac(request_.secret, "job" + heard.salt());
    peer_table.buffer_bytes = settings_.buffer_bytes;
    for (const wire::Member& member : heard.members()) {
      const transport::Endpoint endpoint = {
          .rank = static_cast<uint32_t>(peer_table.members.size()),
          .server = member.server(),
          .host_id = member.host_id(),
          .process = member.process(),
          .local = {.local_name = member.local_name()},
          .network = {.ip = member.ip().empty() ? address_->ip : member.ip(),
                      .port = static_cast<uint16_t>(member.port())}};
      peer_table.members.push_back({endpoint, member.host_name(), member.pid(), member.device()});
      peer_table.buffer_bytes = std::min(peer_table.buffer_bytes, member.buffer_bytes());
    }
    CountRanksPerCore(heard, peer_table);
    return CheckReach();
  }

  absl::Status CheckReach() {
    const PeerTable& peer_table = bootstrap_.peer_table;
    for (const Member& member : peer_table.members) {
      const transport::Endpoint& peer = member.endpoint;
      if (peer.rank == peer_table.rank) continue;
      const transport::Transport* transport =
          transport::ChooseTransport(settings_.transport, peer_table.self().endpoint, peer);
      if (transport == nullptr) {
        return Error(HCCL_E_PARA, "HCCLX_TRANSPORT=", settings_.transport, " cannot reach ",
                     DescribeRank(peer.rank, member.host_name, member.pid),
                     " on another server; set it to auto");
      }
      if (transport->uses_network && !bootstrap_.network_listener) {
        HCCLX_ASSIGN_OR_RETURN(bootstrap_.network_listener, std::move(network_listener_));
      }
    }
    return absl::OkStatus();
  }

  transport::Reactor reactor_;
  const JoinRequest& request_;
  const config::Settings& settings_;
  const std::string local_name_ =
      absl::StrCat(transport::LocalNamePrefix(), "rank.", absl::Hex(RandomId()));
  std::shared_ptr<transport::FramedConnection> connection_;
  std::shared_ptr<transport::FramedConnection> lock_holder_;
  const transport::Address* address_ = nullptr;
  int calls_ = 0;
  std::string last_failure_ = "no reply";
  std::string host_;  // Set once the server has answered.
  absl::StatusOr<Fd> network_listener_;
  BootstrapResult bootstrap_;
  absl::Status outcome_;
};

}  // namespace

std::string DescribeRank(uint32_t rank, absl::string_view host_name, uint32_t pid) {
  return absl::StrCat("rank ", rank, " (host ", host_name, ", pid ", pid, ")");
}

const char* EveryAddress(absl::string_view ip) {
  return absl::StrContains(ip, ':') ? "::" : "0.0.0.0";
}

absl::StatusOr<BootstrapResult> JoinRendezvous(const JoinRequest& request,
                                               const config::Settings& settings) {
  try {
    return Client(request, settings).Run();
  } catch (const std::system_error& error) {
    return Error(HCCL_E_SYSCALL, error.what());  // A server in this process passes that on.
  }
}

}  // namespace hcclx::bootstrap
