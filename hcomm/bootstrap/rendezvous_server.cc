#include "hcomm/bootstrap/rendezvous_server.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <set>

#include "absl/strings/str_join.h"
#include "base/hash.h"
#include "base/lifetime.h"
#include "base/log.h"
#include "base/thread.h"
#include "hcomm/bootstrap/identity.h"
#include "hcomm/bootstrap/peer_table.h"
#include "hcomm/bootstrap/rendezvous.pb.h"
#include "hcomm/bootstrap/rendezvous_spec.h"
#include "hcomm/bootstrap/rendezvous_tree.h"
#include "transport/net/congestion.h"
#include "transport/net/framed_connection.h"

namespace hcclx::bootstrap {
namespace {

using std::chrono_literals::operator""ms;

constexpr Duration kLingerAfterFailure = 500ms;
constexpr size_t kMostNamed = 16;

// If every rank is in one running job, as a different rank of it, the peer table says so.
void FindRunningJob(std::span<const wire::Join> joins, wire::PeerTable& peer_table) {
  for (const auto& running : joins.front().running_jobs()) {
    std::vector<uint32_t> ranks;
    for (const wire::Join& join : joins) {
      const auto rank = join.running_jobs().find(running.first);
      if (rank == join.running_jobs().end()) break;
      ranks.push_back(rank->second);
    }
    if (std::set(ranks.begin(), ranks.end()).size() < joins.size()) continue;
    peer_table.set_running_job(running.first);
    return peer_table.mutable_running_ranks()->Add(ranks.begin(), ranks.end());
  }
}

class Server {
 public:
  Server(std::vector<Fd> listeners, transport::AccessPolicy policy, Duration timeout, uint32_t size,
         const JobIds& job_ids)
      : timeout_(timeout), size_(size) {
    CheckJobIds(job_ids).IgnoreError();
    acceptor_.emplace(reactor_, std::move(policy), std::bind_front(&Server::Admit, this),
                      [this](const absl::Status& cause) { FailHere(cause); });
    for (Fd& listener : listeners) acceptor_->Serve(std::move(listener));
    try {
      thread_ = StartThread("hcclx-startup", [this] { Run(); });
    } catch (const std::system_error& error) {
      dismissed_ = true;
      FailHere(Error(HCCL_E_SYSCALL, error.what()));
      Run();
      throw;
    }
  }

  ~Server() {
    ReplyToAll(absl::OkStatus());
    thread_.join();
  }

  void ReplyToAll(const absl::Status& outcome) {
    reactor_.Post([this, outcome] {
      dismissed_ = true;
      // The server and its process's rank share their limits, and either may be first to meet one.
      const HcclResult code =
          transport::IsLocalFault(outcome) ? HcclCodeOf(outcome) : HCCL_E_REMOTE;
      FailHere(Error(code, "gave up", outcome.ok() ? "" : ": ", outcome.message()));
    });
  }

  bool finished() const { return finished_; }

 private:
  struct PendingRank {
    std::shared_ptr<transport::FramedConnection> connection;
    std::string name;  // Empty until it has joined.
    bool refused = false;
  };

  void Run() {
    reactor_.Run();
    acceptor_.reset();
    pending_.clear();
    Log(LogLevel::kDebug, "the rendezvous server ", reactor_.traffic().ToString());
    finished_ = true;
  }

  static std::string NameOf(const wire::Join& join) {
    const wire::Member& member = join.member();
    if (join.rank() != RendezvousSpec::kAnyRank) {
      return DescribeRank(join.rank(), member.host_name(), member.pid());
    }
    return absl::StrCat("pid ", member.pid(), " on host ", member.host_name());
  }

  void Admit(const transport::Hello& hello, Fd socket) {
    if (hello.purpose != transport::Hello::kRendezvous) return;
    auto connection = transport::FramedConnection::Adopt(
        reactor_, std::move(socket),
        {.on_frame = [this](transport::FramedConnection& from,
                            const std::string& frame) { OnFrame(from, frame); },
         .on_close = [this](transport::FramedConnection& from,
                            const absl::Status&) { OnClose(from); }});
    pending_[connection.get()].connection = connection;
  }

  void SendGreeting(transport::FramedConnection& connection) const {
    wire::Rendezvous message;
    message.set_host(host_);
    connection.Send(message.SerializeAsString());
  }

  void OnFrame(transport::FramedConnection& from, const std::string& frame) {
    wire::Rendezvous message;
    PendingRank& pending = pending_.at(&from);
    if (!message.ParseFromString(frame)) return OnClose(from);
    if (succeeded_ && pending.name.empty()) return OnClose(from);
    if (pending.refused) return;
    if (message.has_join() && pending.name.empty()) return AddRank(pending, message.join());
    if (message.has_failure() && pending.name.empty() && !unattached_.empty()) {
      // It could not reach its parent, which may have left because start-up had failed.
      if (!verdict_) Fail(StatusOf(message.failure()));
      return from.Send(*verdict_);
    }
    if (verdict_ || pending.name.empty()) return;
    if (message.has_failure()) Fail(StatusOf(message.failure()));
    if (message.has_out_of_time()) TimeOut();
    if (message.has_attached() && unattached_.erase(message.attached().index()) > 0)
      SucceedIfDone();
  }

  // Keeps the ids if none contradicts one that was seen before.
  template <typename Ids>
  absl::Status CheckJobIds(const Ids& ids) {
    const auto name = [](const std::string& id) { return id.substr(0, id.find('=')); };
    for (const std::string& id : ids) {
      const auto known = job_ids_.find(name(id));
      if (known == job_ids_.end() || known->second == id) continue;
      return Error(HCCL_E_PARA, host_, " belongs to another job: it has ", known->second,
                   ", and this rank has ", id, "; give each job a port of its own, as in ",
                   "HCCLX_ROOT_ADDR=HOST:PORT, and all ranks of one job the same id");
    }
    for (const std::string& id : ids) job_ids_.emplace(name(id), id);
    return absl::OkStatus();
  }

  void AddRank(PendingRank& pending, const wire::Join& join) {
    if (const absl::Status ours = CheckJobIds(join.job_ids()); !ours.ok()) {
      pending.refused = true;
      return pending.connection->Send(
          FailureMessage(HCCL_E_PARA, ours.message()).SerializeAsString());
    }
    pending.name = NameOf(join);
    joined_.push_back(join);
    round_trips_.push_back(transport::RoundTripOf(pending.connection->socket()));
    SendGreeting(*pending.connection);
    if (verdict_) return pending.connection->Send(*verdict_);
    if (joined_.size() == 1) {
      // Ranks that grow a job have a timeout of their own.
      reactor_.After(std::max<Duration>(timeout_, 1ms * join.timeout_ms()), [this] {
        if (!verdict_) TimeOut();
      });
    }
    if (join.member().process() == ProcessId() && (join.rank() == 0 || !host_has_rank_)) {
      host_has_rank_ = true;
      host_ = NameOf(join);
      for (auto& [connection, other] : pending_) {
        if (!other.name.empty()) SendGreeting(*connection);
      }
    }
    if (const absl::Status fits = Check(join); !fits.ok()) return Fail(fits);
    if (join.size() > kFanOut) PlaceLatest(*pending.connection);
    SucceedIfDone();
  }

  void PlaceLatest(transport::FramedConnection& connection) {
    const uint32_t index = joined_.size() - 1;
    wire::Rendezvous message;
    wire::Place& place = *message.mutable_place();
    place.set_index(index);
    place.set_name(NameOf(joined_.back()));
    place.set_salt(salt_.data(), salt_.size());
    if (index < kFanOut) return connection.Send(message.SerializeAsString());
    *place.mutable_parent() = joined_[ParentOf(index)].member();
    place.set_parent_name(NameOf(joined_[ParentOf(index)]));
    connection.Send(message.SerializeAsString());
    unattached_.insert(index);
    pending_.erase(&connection);  // A new socket has taken these few bytes at once.
  }

  absl::Status Check(const wire::Join& join) {
    const wire::Join& first = joined_.front();
    if (join.has_failure()) {
      return Error(
          static_cast<HcclResult>(std::clamp<int>(join.failure().code(), 1, HCCL_E_RESERVED)),
          NameOf(join), " cannot join: ", join.failure().text());
    }
    if (join.size() != first.size()) {
      return Error(HCCL_E_PARA, NameOf(join), " says that the job has ", join.size(),
                   " ranks, but ", NameOf(first), " says ", first.size(),
                   "; pass the same number on every rank");
    }
    if (joined_.size() > join.size() && join.rank() == RendezvousSpec::kAnyRank) {
      return Error(HCCL_E_PARA, NameOf(join), " is one too many for a job of ", join.size());
    }
    if (join.member().transport() != first.member().transport()) {
      return Error(HCCL_E_PARA, NameOf(join), " has HCCLX_TRANSPORT=", join.member().transport(),
                   ", but ", NameOf(first), " has ", first.member().transport(),
                   "; set it alike on every rank");
    }
    if (join.member().on_gpu() != first.member().on_gpu()) {
      return Error(HCCL_E_PARA, NameOf(join.member().on_gpu() ? join : first),
                   " has HCCLX_DEVICE=cuda, but ", NameOf(join.member().on_gpu() ? first : join),
                   " has host devices; set it alike on every rank");
    }
    if (join.rank() == RendezvousSpec::kAnyRank && first.rank() == RendezvousSpec::kAnyRank) {
      return absl::OkStatus();
    }
    if (join.rank() >= join.size() || first.rank() >= join.size()) {
      return Error(HCCL_E_PARA, NameOf(join), " does not fit a job of ", join.size(), " ranks");
    }
    if (!ranks_.insert(join.rank()).second) {
      return Error(HCCL_E_PARA, "duplicate rank: ", NameOf(join), " came after ",
                   NameOf(*std::ranges::find(joined_, join.rank(), &wire::Join::rank)),
                   "; give each process a rank of its own, and each job its own HCCLX_JOB_TOKEN");
    }
    return absl::OkStatus();
  }

  void OnClose(transport::FramedConnection& from) {
    const auto node = pending_.extract(&from);
    if (verdict_ || node.mapped().name.empty()) return;
    Fail(Error(HCCL_E_REMOTE, node.mapped().name, " died during start-up"));
  }

  void TimeOut() {
    if (joined_.empty()) return;
    const uint32_t size = joined_.front().size();
    if (joined_.size() == size) {
      const uint32_t index = *unattached_.begin();
      return Fail(Error(HCCL_E_TIMEOUT, NameOf(joined_[index]), " arrived, but did not report in ",
                        "time through ", NameOf(joined_[ParentOf(index)]),
                        "; one of them, or a rank that relays for them, is stopped or cut off"));
    }
    std::vector<std::string> missing;
    for (uint32_t rank = 0; !ranks_.empty() && rank < size && missing.size() < kMostNamed; ++rank) {
      if (!ranks_.contains(rank)) missing.push_back(absl::StrCat("rank ", rank));
    }
    if (const size_t unnamed = size - joined_.size() - missing.size(); unnamed > 0) {
      missing.push_back(absl::StrCat(unnamed, " more"));
    }
    Fail(Error(HCCL_E_TIMEOUT, absl::StrJoin(missing, ", "), " did not arrive in time (",
               joined_.size(), " of ", size,
               " did); start every rank, or raise HCCL_CONNECT_TIMEOUT"));
  }

  void SucceedIfDone() {
    if (joined_.size() != joined_.front().size() || !unattached_.empty()) return;
    // The next job may use the same address as soon as one rank has its answer.
    acceptor_.reset();
    succeeded_ = true;
    const auto own = std::ranges::find(
        joined_, ProcessId(), [](const wire::Join& join) { return join.member().process(); });
    const std::string here = own == joined_.end() ? HostId() : own->member().host_id();
    const Duration round_trip = TypicalRoundTrip(here);
    // Ranks that came without a number get one by host and device, this host first.
    std::ranges::sort(joined_, {}, [&](const wire::Join& join) {
      const wire::Member& member = join.member();
      return std::tuple(join.rank(), member.host_id() != here, member.ip(), member.host_id(),
                        member.device(), member.pid());
    });
    wire::Rendezvous message;
    wire::PeerTable& peer_table = *message.mutable_peer_table();
    peer_table.set_job(RandomId());
    peer_table.set_salt(salt_.data(), salt_.size());
    for (const wire::Join& join : joined_) *peer_table.add_members() = join.member();
    peer_table.set_round_trip_us(round_trip / std::chrono::microseconds(1));
    FindRunningJob(joined_, peer_table);
    dismissed_ = true;
    Announce(message);
  }

  // The median over the ranks of other hosts. Their connections have measured it already.
  Duration TypicalRoundTrip(const std::string& here) const {
    std::vector<Duration> trips;
    for (size_t index = 0; index < joined_.size(); ++index) {
      if (joined_[index].member().host_id() != here) trips.push_back(round_trips_[index]);
    }
    std::ranges::sort(trips);
    return trips.empty() ? Duration() : trips[(trips.size() - 1) / 2];
  }

  void Fail(const absl::Status& cause) {
    Announce(FailureMessage(HcclCodeOf(cause), cause.message()));
  }

  void FailHere(const absl::Status& cause) {
    if (!verdict_) Fail(Error(HcclCodeOf(cause), host_, " ", cause.message()));
  }

  void Announce(const wire::Rendezvous& message) {
    verdict_ = message.SerializeAsString();
    for (auto& [connection, pending] : pending_) {
      if (!pending.name.empty()) connection->Send(*verdict_);
    }
    StopWhenDone(Clock::now());
  }

  void StopWhenDone(Clock::time_point announced) {
    const bool flushed =
        std::ranges::all_of(pending_, [](const auto& pending) { return pending.first->flushed(); });
    const bool all_came =
        unattached_.empty() && joined_.size() >= (joined_.empty() ? size_ : joined_.front().size());
    // A failure is kept at least until this process's own rank has come for it.
    const Duration linger = !dismissed_ ? timeout_
                            : all_came  ? Duration::zero()
                                        : kLingerAfterFailure;
    if (Clock::now() >= announced + linger + (flushed ? Duration::zero() : kDeliverWithin)) {
      return reactor_.Stop();
    }
    reactor_.After(flushed ? 20ms : 2ms, [this, announced] { StopWhenDone(announced); });
  }

  transport::Reactor reactor_;
  const Duration timeout_;
  const uint32_t size_;
  std::map<std::string, std::string> job_ids_;  // By name.
  std::optional<transport::Acceptor> acceptor_;
  std::map<transport::FramedConnection*, PendingRank> pending_;
  const transport::Nonce salt_ = transport::RandomSecret();
  // These two are in the order of arrival, by which the next counts too.
  std::vector<wire::Join> joined_;
  std::vector<Duration> round_trips_;
  std::set<uint32_t> unattached_;
  std::set<uint32_t> ranks_;
  std::string host_ = absl::StrCat("the process that hosts the rendezvous, usually rank 0 (host ",
                                   HostName(), ", pid ", getpid(), ")");
  bool host_has_rank_ = false;
  bool succeeded_ = false;
  bool dismissed_ = false;
  std::optional<std::string> verdict_;
  std::atomic<bool> finished_{false};
  std::thread thread_;
};

struct Servers {
  std::mutex mutex;
  std::map<uint64_t, std::unique_ptr<Server>> by_id;
};

}  // namespace

void ServeRendezvous(uint64_t id, std::vector<Fd> listeners, transport::AccessPolicy policy,
                     Duration timeout, uint32_t size, const JobIds& job_ids) {
  auto server =
      std::make_unique<Server>(std::move(listeners), std::move(policy), timeout, size, job_ids);
  auto& servers = ProcessWide<Servers>();
  const std::lock_guard lock(servers.mutex);
  std::erase_if(servers.by_id, [](const auto& entry) { return entry.second->finished(); });
  servers.by_id[id] = std::move(server);
}

void EndRendezvous(uint64_t id, const absl::Status& outcome) {
  auto& servers = ProcessWide<Servers>();
  std::unique_lock lock(servers.mutex);
  const auto server = servers.by_id.extract(id);
  lock.unlock();
  if (server) server.mapped()->ReplyToAll(outcome);
}

}  // namespace hcclx::bootstrap
