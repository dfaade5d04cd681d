#include "hcomm/bootstrap/rendezvous_client.h"

#include <unistd.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/text.h"
#include "hcomm/bootstrap/host_address.h"
#include "hcomm/bootstrap/identity.h"
#include "hcomm/bootstrap/member.h"
#include "hcomm/bootstrap/rendezvous_tree.h"
#include "transport/net/framed_connection.h"
#include "transport/transport.h"

namespace hcclx::bootstrap {
namespace {

using std::chrono_literals::operator""ms;

constexpr Duration kLongestRetryPause = 100ms;
constexpr Duration kTryAnAddressFor = 3000ms;
constexpr Duration kAwaitMissingList = 1000ms;
constexpr Duration kAwaitLockHolder = 1000ms;
constexpr Duration kCheckEvery = 50ms;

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
    if (request_.options.check) reactor_.After(kCheckEvery, [this] { Check(); });
    reactor_.Run();
    Log(LogLevel::kDebug, "at the rendezvous this rank ", reactor_.traffic().ToString());
    HCCLX_RETURN_IF_ERROR(outcome_);
    return std::move(bootstrap_);
  }

 private:
  void Finish(absl::Status outcome) {
    if (std::exchange(finished_, true)) return;
    outcome_ = std::move(outcome);
    // They have their answer already, unless this rank never got one.
    children_.Answer(FailureMessage(HcclCodeOf(outcome_), outcome_.message()).SerializeAsString());
    StopWhenDelivered(After(kDeliverWithin));
  }

  void StopWhenDelivered(Deadline deadline) {
    if (children_.flushed() || Clock::now() > deadline) return reactor_.Stop();
    reactor_.After(2ms, [this, deadline] { StopWhenDelivered(deadline); });
  }

  void SendUp(const wire::Rendezvous& message) {
    if (connection_ && !finished_) connection_->Send(message.SerializeAsString());
  }

  // For a cause of this rank's own, which the others would take for its death.
  void GiveUp(const absl::Status& cause) {
    if (!host_.empty()) {
      const wire::Rendezvous message =
          FailureMessage(transport::IsLocalFault(cause) ? HcclCodeOf(cause) : HCCL_E_REMOTE,
                         absl::StrCat(name_, " gave up: ", cause.message()));
      SendUp(message);
      children_.Answer(message.SerializeAsString());
    }
    Finish(cause);
  }

  void Check() {
    if (const absl::Status status = request_.options.check(); !status.ok()) return GiveUp(status);
    reactor_.After(kCheckEvery, [this] { Check(); });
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

  void Dial(const transport::Address& address, const transport::Secret& secret,
            void (Client::*on_close)(const absl::Status&), const std::string& source_ip = "") {
    connection_ = transport::FramedConnection::Dial(
        reactor_, {address, {.purpose = transport::Hello::kRendezvous}, secret, source_ip},
        {.on_frame = [this](transport::FramedConnection&,
                            const std::string& frame) { OnFrame(frame); },
         .on_close =
             [this, on_close](transport::FramedConnection&, const absl::Status& why) {
               connection_.reset();
               if (!finished_) (this->*on_close)(why);
             },
         .on_connect =
             [this](transport::FramedConnection&) {
               if (host_.empty()) Join();
             }});
  }

  void Call() {
    address_ = &request_.addresses[calls_++ % request_.addresses.size()];
    Dial(*address_, request_.secret, &Client::HungUp, request_.source_ip);
    if (request_.addresses.size() == 1 || request_.server_is_running) return;
    reactor_.After(kTryAnAddressFor, [this, call = std::weak_ptr(connection_)] {
      if (!call.expired() && host_.empty()) Call();
    });
  }

  void HungUp(const absl::Status& why) {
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
    wire::Rendezvous message;
    wire::Join& join = *message.mutable_join();
    join.set_rank(request_.rank);
    join.set_size(request_.size);
    join.set_timeout_ms(settings_.connect_timeout / 1ms);
    wire::Member& member = *join.mutable_member() =
        DescribeProcess(settings_, transport::LocalAddressOf(connection_->socket()).ip);
    host_id_ = member.host_id();
    member.set_device(request_.device);
    member.set_server(request_.server_label);
    member.set_local_name(local_name_);
    const RunningJobs& running = request_.options.running_jobs;
    join.mutable_running_jobs()->insert(running.begin(), running.end());
    for (const std::string& id : request_.job_ids) join.add_job_ids(id);
    if (const absl::Status opened = OpenListeners(member); !opened.ok()) {
      join.mutable_failure()->set_code(HcclCodeOf(opened));
      join.mutable_failure()->set_text(std::string(opened.message()));
    }
    connection_->Send(message.SerializeAsString());
  }

  void OnFrame(const std::string& frame) {
    if (finished_) return;
    wire::Rendezvous message;
    if (frame.empty() || !message.ParseFromString(frame)) {
      return Finish(Refused(address_->ToString() + " refused the call"));
    }
    if (message.has_host()) {
      host_ = Printable(message.host());
      attached_ = !parent_.empty();
      children_.Greet(frame);
      Log(LogLevel::kInfo, "waiting for the other ranks at ", address_->ToString(), " with ", host_,
          attached_ ? ", through " : "", parent_);
    }
    if (message.has_place()) TakePlace(message.place());
    if (message.has_peer_table() || message.has_failure()) children_.Answer(frame);
    if (message.has_peer_table()) Finish(AcceptPeerTable(message.peer_table()));
    if (message.has_failure()) Finish(StatusOf(message.failure()));
  }

  transport::Secret JobSecret(const std::string& salt) const {
    return transport::Hmac(request_.secret, "job" + salt);
  }

  void TakePlace(const wire::Place& place) {
    name_ = Printable(place.name());
    for (uint32_t index = place.index(); index >= kFanOut; index = ParentOf(index)) ++depth_;
    const transport::Secret secret = JobSecret(place.salt());
    const Fd none;
    const std::array<const Fd*, 2> listeners = {
        &bootstrap_.local_listener, network_listener_.ok() ? &*network_listener_ : &none};
    const absl::Status listening =
        children_.Await(place.index(), request_.size, listeners, {secret, settings_.whitelist});
    if (!place.has_parent()) return listening.ok() ? void() : GiveUp(listening);

    parent_ = Printable(place.parent_name());
    const transport::Endpoint parent = EndpointOf(place.parent(), address_->ip);
    if (!listening.ok()) return CannotAttach(listening);
    if (parent.host_id != host_id_ && parent.network.port == 0) {
      return CannotAttach(
          Error(HCCL_E_UNAVAIL, "it has no port; widen HCCL_HOST_SOCKET_PORT_RANGE"));
    }
    Dial(parent.host_id == host_id_ ? parent.local : parent.network, secret, &Client::ParentHungUp);
    wire::Rendezvous message;
    message.mutable_attached()->set_index(place.index());
    message.mutable_attached()->set_name(name_);
    SendUp(message);
  }

  void ParentHungUp(const absl::Status& why) {
    if (attached_) return Finish(Error(HCCL_E_REMOTE, parent_, " died during start-up"));
    CannotAttach(why);
  }

  // The parent may have left because start-up has failed, and then the server knows why.
  void CannotAttach(const absl::Status& why) {
    outcome_ = why.ok() || HcclCodeOf(why) == HCCL_E_NOT_FOUND
                   ? Error(HCCL_E_REMOTE, parent_, " died during start-up")
                   : Error(HcclCodeOf(why), name_, " cannot reach ", parent_, ": ", why.message());
    parent_.clear();
    Dial(*address_, request_.secret, &Client::ServerHasGone, request_.source_ip);
    SendUp(FailureMessage(HcclCodeOf(outcome_), outcome_.message()));
  }

  void ServerHasGone(const absl::Status& /*why*/) {
    Finish(Error(HcclCodeOf(outcome_), outcome_.message(), ", or left because ", host_, " had"));
  }

  void OnChildMessage(const wire::Rendezvous& message) {
    message.has_out_of_time() ? OnTimeout() : SendUp(message);
  }

  void OnTimeout() {
    if (std::exchange(out_of_time_, true)) return;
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
    SendUp(message);
    // The rank next to a stopped one is the first to stop waiting, and tells those below it.
    reactor_.After(depth_ * kAwaitMissingList, [this, limit] {
      Finish(Error(HCCL_E_TIMEOUT, parent_.empty() ? host_ : parent_, " did not answer", limit,
                   "; it is stopped or cut off"));
    });
  }

  absl::Status AcceptPeerTable(const wire::PeerTable& heard) {
    const auto self = std::ranges::find(heard.members(), local_name_, &wire::Member::local_name);
    if (self == heard.members().end() || heard.salt().size() != sizeof(transport::Nonce) ||
        heard.members_size() != static_cast<int>(request_.size)) {
      return Error(HCCL_E_NETWORK, "the rendezvous sent a malformed peer table");
    }
    bootstrap_.peer_table = ReadPeerTable(heard, self - heard.members().begin(), address_->ip);
    bootstrap_.peer_table.secret = JobSecret(heard.salt());
    bootstrap_.running_job = heard.running_job();
    bootstrap_.running_ranks.assign(heard.running_ranks().begin(), heard.running_ranks().end());
    // The running job has its own listeners.
    return bootstrap_.running_ranks.empty() ? CheckReach() : absl::OkStatus();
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
  Children children_{reactor_,
                     {.on_message = std::bind_front(&Client::OnChildMessage, this),
                      .on_exhausted = std::bind_front(&Client::GiveUp, this)}};
  const JoinRequest& request_;
  const config::Settings& settings_;
  const std::string local_name_ =
      absl::StrCat(transport::LocalNamePrefix(), "rank.", absl::Hex(RandomId()));
  std::string name_ = DescribeRank(request_.rank, HostName(), getpid());
  std::string host_id_;
  std::shared_ptr<transport::FramedConnection> connection_;  // To the server, or else the parent.
  std::shared_ptr<transport::FramedConnection> lock_holder_;
  const transport::Address* address_ = nullptr;
  int calls_ = 0;
  std::string last_failure_ = "no reply";
  std::string host_;    // Set once the server has answered.
  std::string parent_;  // Empty if that is the server.
  bool attached_ = false;
  int depth_ = 1;
  bool out_of_time_ = false;
  bool finished_ = false;
  absl::StatusOr<Fd> network_listener_;
  BootstrapResult bootstrap_;
  absl::Status outcome_;
};

}  // namespace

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
