#include "hcomm/control/control_service.h"

#include <numeric>

#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "hcomm/health/process_registry.h"

namespace hcclx::control {
namespace {

using std::chrono_literals::operator""ms;

constexpr Duration kFlushWithin = 500ms;
constexpr Duration kStatusWithin = 1000ms;
constexpr Duration kLongestExit = std::chrono::seconds(3);

struct LiveServices {
  std::mutex mutex;
  std::vector<ControlService*> services;
};

// Unlike an atexit handler, this runs after the program's static destructors, which may still make
// calls.
[[gnu::destructor]] void LeaveAtExit() {
  LiveServices& live = ProcessWide<LiveServices>();
  const std::lock_guard lock(live.mutex);
  std::vector<std::future<void>> reports;
  reports.reserve(live.services.size());
  for (ControlService* service : live.services) reports.push_back(service->Leave(/*exiting=*/true));
  const Deadline deadline = After(kLongestExit);
  for (const std::future<void>& report : reports) report.wait_until(deadline);
}

void LeaveAndDelete(ControlService* service) {
  // The parent's LiveServices, which the child never uses or frees, still points to it.
  if (service->inherited()) return;
  const std::unique_ptr<ControlService> owned(service);
  service->Leave(/*exiting=*/false).wait();
  LiveServices& live = ProcessWide<LiveServices>();
  const std::lock_guard lock(live.mutex);
  std::erase(live.services, service);
}

// What decides how a job's ranks are reached and watched.
auto NetworkSettings(const config::Settings& settings) {
  return std::tie(settings.transport, settings.heartbeat_timeout, settings.whitelist,
                  settings.listen_ports, settings.if_ip, settings.interfaces.names,
                  settings.interfaces.exclude, settings.interfaces.exact, settings.ipv6);
}

// Runs `start` on the service thread, and waits until the function that it is given is called.
template <typename Result, typename Start>
Result Await(Reactor& reactor, const Start& start) {
  auto promise = std::make_shared<std::promise<Result>>();
  std::future<Result> result = promise->get_future();
  // If an exception loses the function, the promise breaks and the wait ends.
  reactor.Post([promise = std::move(promise), start] {
    start([promise](Result value) { promise->set_value(std::move(value)); });
  });
  return result.get();
}

}  // namespace

absl::StatusOr<std::shared_ptr<ControlService>> ControlService::Start(
    bootstrap::BootstrapResult bootstrap, const config::Settings& settings) {
  HCCLX_ASSIGN_OR_RETURN(const std::vector<fault::Fault> faults, fault::ReadFaults());
  std::shared_ptr<ControlService> service(
      new ControlService(std::move(bootstrap), settings, faults), LeaveAndDelete);
  LiveServices& live = ProcessWide<LiveServices>();
  const std::lock_guard lock(live.mutex);
  live.services.push_back(service.get());
  return service;
}

std::map<uint64_t, std::shared_ptr<ControlService>> ControlService::Shareable(
    int32_t device, const config::Settings& settings) {
  std::map<uint64_t, std::shared_ptr<ControlService>> shareable;
  if (const auto faults = fault::ReadFaults(); !faults.ok() || !faults->empty()) return shareable;
  // Dropping a last reference takes the lock, so these outlast it.
  std::vector<std::shared_ptr<ControlService>> services;
  {
    LiveServices& live = ProcessWide<LiveServices>();
    const std::lock_guard lock(live.mutex);
    for (ControlService* service : live.services)
      services.push_back(service->weak_from_this().lock());
  }
  std::map<uint64_t, int> ranks_here;
  for (const std::shared_ptr<ControlService>& service : services) {
    if (!service || service->peer_table_.self().device != device) continue;
    ++ranks_here[service->peer_table_.job];
    if (service->shareable_ && !service->connections_.any_failed() &&
        NetworkSettings(service->settings_) == NetworkSettings(settings)) {
      shareable[service->peer_table_.job] = service;
    }
  }
  // Of two threads on one device, either may be the caller.
  std::erase_if(shareable, [&](const auto& entry) { return ranks_here[entry.first] > 1; });
  return shareable;
}

ControlService::ControlService(bootstrap::BootstrapResult bootstrap,
                               const config::Settings& settings,
                               const std::vector<fault::Fault>& faults)
    : peer_table_(std::move(bootstrap.peer_table)),
      settings_(settings),
      // Faults count the ranks of their job, and a rank table's servers are its own.
      shareable_(faults.empty() && peer_table_.self().endpoint.server.empty()),
      fault_injector_(faults, peer_table_.rank,
                      [this] { reactor_.Post([this] { connections_.Mute(); }); }),
      link_connector_(reactor_, peer_table_.self().endpoint, peer_table_.secret,
                      std::bind_front(&ControlService::Fail, this)),
      registry_(peer_table_.self().device),
      connections_(
          reactor_, peer_table_,
          {.on_message = [this](uint32_t from,
                                const wire::ControlMessage& message) { Dispatch(from, message); },
           .on_exit = [this](const wire::PeerExit& peer_exit) { ring_.Publish(peer_exit); },
           .on_exhausted = std::bind_front(&ControlService::FailAll, this)}),
      ring_(reactor_, peer_table_, connections_, registry_, settings.heartbeat_timeout),
      prober_(reactor_, peer_table_, connections_, registry_, ring_),
      barriers_(reactor_, connections_, ring_),
      shrinker_(reactor_, peer_table_, connections_, registry_, ring_),
      socket_closer_(reactor_, connections_, link_connector_.socket_cache()) {
  acceptor_.emplace(reactor_, transport::AccessPolicy{peer_table_.secret, settings.whitelist},
                    std::bind_front(&ControlService::Admit, this),
                    std::bind_front(&ControlService::FailAll, this));
  for (Fd* listener :
       {&bootstrap.local_listener, &bootstrap.network_listener, &bootstrap.rank_lock}) {
    if (*listener) acceptor_->Serve(std::move(*listener));
  }
  ring_.Start([this](const std::shared_ptr<CommHealth>& health) {
    prober_.CompareLastCalls(health, [] {});
  });
  try {
    thread_ = StartThread("hcclx-control", [this] { reactor_.Run(); });
  } catch (const std::system_error& error) {
    // The others have their peer table, and would take this rank for dead.
    FailAll(Error(HCCL_E_SYSCALL, error.what()));
    SendExitReport(/*exiting=*/false, [this] { reactor_.Stop(); });
    reactor_.Run();
    throw;
  }
}

ControlService::~ControlService() {
  reactor_.Stop();
  thread_.join();
  Log(LogLevel::kDebug, "the control service ", reactor_.traffic().ToString());
}

std::shared_ptr<CommHealth> ControlService::Open(Membership membership, Duration exec_timeout) {
  const auto announce = [this](const wire::CommFailure& failure) {
    reactor_.Post([this, failure] { ring_.Publish(failure); });
  };
  const auto probe = [this] { prober_.WakeSoon(); };
  auto health =
      std::make_shared<CommHealth>(CommHealth::Service{peer_table_, settings_.heartbeat_timeout,
                                                       fault_injector_, announce, probe},
                                   std::move(membership), exec_timeout);
  ProcessWide<health::ProcessRegistry>().Add(*health);
  reactor_.Post([this, health] {
    registry_.Add(health);
    ring_.ReplayFailures(*health);
  });
  return health;
}

void ControlService::Close(CommHealth& health) {
  if (health.closed()) return;
  health.Close(ProcessWide<health::ProcessRegistry>().Remove(health));
  reactor_.Post([this, id = health.membership.id] {
    registry_.Retire(id);
    link_connector_.Forget(id);
  });
}

absl::Status ControlService::HostBarrier(const std::shared_ptr<CommHealth>& health,
                                         Duration timeout) {
  HCCLX_RETURN_IF_ERROR(health->error());
  return Await<absl::Status>(reactor_, [=, this](HostBarriers::Done done) {
    barriers_.Enter(health, timeout, std::move(done));
  });
}

Shrinker::Result ControlService::Shrink(const std::shared_ptr<CommHealth>& health, Duration timeout,
                                        uint64_t grown_job) {
  return Await<Shrinker::Result>(reactor_, [=, this](Shrinker::Done done) {
    shrinker_.Begin(health, timeout, grown_job, std::move(done));
  });
}

absl::Status ControlService::CompareLastCalls(const std::shared_ptr<CommHealth>& health) {
  return Await<absl::Status>(reactor_, [=, this](const std::function<void(absl::Status)>& done) {
    prober_.CompareLastCalls(health, [health, done] { done(health->MismatchError()); });
  });
}

std::future<void> ControlService::Leave(bool exiting) {
  const auto done = std::make_shared<std::promise<void>>();
  std::future<void> left = done->get_future();
  reactor_.Post([this, exiting, done] {
    // A program that exits without destroying has its last calls compared now.
    const auto pending = std::make_shared<size_t>(registry_.open().size() + 1);
    const auto next = [=, this] {
      if (--*pending == 0) SendExitReport(exiting, [done] { done->set_value(); });
    };
    for (const auto& [id, health] : registry_.open()) prober_.CompareLastCalls(health, next);
    next();
  });
  return left;
}

void ControlService::SendExitReport(bool exiting, Reactor::Action done) {
  acceptor_.reset();
  ring_.SendExitReport(exiting);
  connections_.Mute();
  // A new connection takes two round trips.
  AwaitFlush(After(kFlushWithin + 2 * peer_table_.round_trip), std::move(done));
}

void ControlService::AwaitFlush(Deadline deadline, Reactor::Action done) {
  if (connections_.flushed() || Clock::now() > deadline) return done();
  reactor_.After(1ms, [this, deadline, done = std::move(done)] { AwaitFlush(deadline, done); });
}

void ControlService::Fail(uint64_t communicator, const absl::Status& cause) {
  const bootstrap::Member& self = peer_table_.self();
  wire::CommFailure failure;
  failure.set_communicator(communicator);
  failure.set_code(HcclCodeOf(cause));
  failure.set_text(absl::StrCat(bootstrap::DescribeRank(peer_table_.rank, self.host_name, self.pid),
                                " ", cause.message()));
  ring_.Publish(failure);
  if (communicator != peer_table_.job || job_failure_) return;
  job_failure_ = failure;
  Log(LogLevel::kError, failure.text());
}

void ControlService::FailAll(const absl::Status& cause) {
  shareable_ = false;
  Fail(peer_table_.job, cause);
  for (const auto& [id, health] : registry_.open()) Fail(id, cause);
}

// Two processes with one rank belong to two jobs, and neither can tell whose the other ranks are.
void ControlService::RefuseDuplicate(FramedConnection& client, const std::string& who) {
  const std::string cause =
      absl::StrCat("has a duplicate, ", Printable(who), ", so two jobs may have mixed; give each ",
                   "process a rank of its own, and each job its own HCCLX_JOB_TOKEN");
  FailAll(Error(HCCL_E_PARA, cause));
  client.Send(absl::StrCat(bootstrap::DescribeRank(peer_table_.rank, peer_table_.self().host_name,
                                                   peer_table_.self().pid),
                           " ", cause));
}

void ControlService::Admit(const transport::Hello& hello, Fd socket) {
  if (hello.purpose == transport::Hello::kStatus || hello.purpose == transport::Hello::kDuplicate) {
    const auto serve = hello.purpose == transport::Hello::kStatus
                           ? &ControlService::ServeStatus
                           : &ControlService::RefuseDuplicate;
    local_clients_.push_back(FramedConnection::Adopt(
        reactor_, std::move(socket),
        {.on_frame = std::bind_front(serve, this),
         .on_close = [this](FramedConnection& client, const absl::Status& /*why*/) {
           local_clients_.remove(client.shared_from_this());
         }}));
  } else if (hello.from >= peer_table_.members.size()) {
    return;
  } else if (hello.purpose == transport::Hello::kOneMessage) {
    connections_.AdoptShort(hello.from, std::move(socket));
  } else if (hello.purpose == transport::Hello::kControl) {
    connections_.Adopt(hello.from, std::move(socket));
    // A rank without descriptors may have had no connection to send that on.
    if (!job_failure_) return;
    wire::ControlMessage message;
    *message.mutable_failure() = *job_failure_;
    connections_.Send(hello.from, message);
  } else if (hello.purpose < transport::Hello::kControl) {
    if (!registry_.IsClosed(hello.communicator)) {
      link_connector_.Accept(hello, peer_table_.members[hello.from].endpoint, std::move(socket));
    }
  }
}

void ControlService::Dispatch(uint32_t from, const wire::ControlMessage& message) {
  switch (message.kind_case()) {
    case wire::ControlMessage::kQuery: {
      const wire::Query& query = message.query();
      wire::ControlMessage reply;
      if (query.has_ballot()) {
        *reply.mutable_reply()->mutable_vote() = shrinker_.Vote(from, query.ballot());
      } else if (query.has_close_socket()) {
        reply.mutable_reply()->set_socket_closed(socket_closer_.Answer(from, query.close_socket()));
      } else {
        *reply.mutable_reply() = registry_.Reply(query);
        if (query.link_is_full()) prober_.Drain(query.communicator(), query.from_rank());
      }
      reply.mutable_reply()->set_id(query.id());
      return connections_.Reply(from, reply);
    }
    case wire::ControlMessage::kPeerExit:
      return ring_.Publish(message.peer_exit());
    case wire::ControlMessage::kFailure:
      return ring_.Publish(message.failure());
    case wire::ControlMessage::kMismatchReport:
      return prober_.OnMessage(message.mismatch_report());
    case wire::ControlMessage::kBarrier:
      return barriers_.OnMessage(from, message.barrier());
    case wire::ControlMessage::kDecision:
      return shrinker_.Decide(message.decision());
    default:
      return;
  }
}

void ControlService::ServeStatus(FramedConnection& client, const std::string& frame) {
  wire::StatusRequest request;
  if (!request.ParseFromString(frame)) return;
  std::vector<uint32_t> ranks(request.survey() ? peer_table_.members.size() : 0);
  std::iota(ranks.begin(), ranks.end(), 0);
  wire::Query query;
  query.set_everything(true);
  query.set_depth(request.depth());
  connections_.Ask(
      ranks, query, kStatusWithin,
      [this, ranks, weak = client.weak_from_this()](const ControlConnections::Replies& replies) {
        wire::JobStatus job;
        job.set_job(peer_table_.job);
        job.set_longest_survey_ms(
            ControlConnections::LongestAsk(peer_table_.members.size(), kStatusWithin) / 1ms);
        for (const uint32_t rank : ranks) {
          wire::RankStatus& status = *job.add_ranks();
          status.set_host(peer_table_.members[rank].host_name);
          status.set_pid(peer_table_.members[rank].pid);
          status.set_device(peer_table_.members[rank].device);
          if (const wire::PeerExit* peer_exit = connections_.ExitOf(rank))
            *status.mutable_peer_exit() = *peer_exit;
          status.set_answered(replies.contains(rank));
          if (status.answered()) *status.mutable_reports() = replies.at(rank).reports();
        }
        if (const auto framed = weak.lock()) framed->Send(job.SerializeAsString());
      });
}

}  // namespace hcclx::control
