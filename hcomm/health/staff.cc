#include "hcomm/health/staff.h"

#include <numeric>

#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"

namespace hcclx {
namespace {

using std::chrono_literals::operator""ms;

constexpr Duration kFlushWithin = 500ms;
constexpr Duration kSurveyWithin = 1000ms;

}  // namespace

Staff::Staff(Seat seat, const Settings& settings, const std::vector<Fault>& faults)
    : roster(std::move(seat.roster)),
      heartbeat_timeout(settings.heartbeat_timeout),
      saboteur(faults, roster.rank, [this] { reactor.Post([this] { exchange.Mute(); }); }),
      link_connector(reactor, roster.self().endpoint, roster.secret,
                     std::bind_front(&Staff::Fail, this)),
      shelf(roster.self().device),
      exchange(reactor, roster,
               {.on_note = [this](uint32_t from, const wire::Note& note) { Dispatch(from, note); },
                .on_loss = [this](const wire::Loss& loss) { ring.Learn(loss); },
                .on_exhausted = std::bind_front(&Staff::FailAll, this)}),
      ring(reactor, roster, exchange, shelf, heartbeat_timeout),
      inquiry(reactor, roster, exchange, shelf, ring),
      barriers(reactor, exchange, ring),
      shrinker(reactor, roster, exchange, shelf, ring) {
  acceptor_.emplace(reactor, AccessPolicy{roster.secret, settings.whitelist},
                    std::bind_front(&Staff::Admit, this), std::bind_front(&Staff::FailAll, this));
  for (Fd* listener : {&seat.local_listener, &seat.network_listener, &seat.rank_lock}) {
    if (*listener) acceptor_->Serve(std::move(*listener));
  }
  ring.Start([this](const std::shared_ptr<Book>& book) { inquiry.CompareLastCalls(book, [] {}); });
  try {
    thread_ = StartThread("hcclx-health", [this] { reactor.Run(); });
  } catch (const std::system_error& error) {
    // The others have their roster, and would take this rank for dead.
    FailAll(Error(HCCL_E_SYSCALL, error.what()));
    SayGoodbye(/*exiting=*/false, [this] { reactor.Stop(); });
    reactor.Run();
    throw;
  }
}

Staff::~Staff() {
  reactor.Stop();
  thread_.join();
}

void Staff::Announce(const wire::Verdict& verdict) {
  reactor.Post([this, verdict] { ring.Learn(verdict); });
}

std::future<void> Staff::Leave(bool exiting) {
  const auto done = std::make_shared<std::promise<void>>();
  std::future<void> left = done->get_future();
  reactor.Post([this, exiting, done] { SayGoodbye(exiting, [done] { done->set_value(); }); });
  return left;
}

void Staff::SayGoodbye(bool exiting, Reactor::Action done) {
  acceptor_.reset();
  ring.SayGoodbye(exiting);
  exchange.Mute();
  // A new connection takes two round trips.
  AwaitFlush(After(kFlushWithin + 2 * roster.round_trip), std::move(done));
}

void Staff::AwaitFlush(Deadline deadline, Reactor::Action done) {
  if (exchange.flushed() || Clock::now() > deadline) return done();
  reactor.After(1ms, [this, deadline, done = std::move(done)] { AwaitFlush(deadline, done); });
}

void Staff::Fail(uint64_t communicator, const absl::Status& cause) {
  const Member& self = roster.self();
  wire::Verdict verdict;
  verdict.set_communicator(communicator);
  verdict.set_code(HcclCodeOf(cause));
  verdict.set_text(
      absl::StrCat(Describe(roster.rank, self.host_name, self.pid), " ", cause.message()));
  ring.Learn(verdict);
  if (communicator != roster.job || job_failure_) return;
  job_failure_ = verdict;
  Log(LogLevel::kError, verdict.text());
}

void Staff::FailAll(const absl::Status& cause) {
  Fail(roster.job, cause);
  for (const auto& [id, book] : shelf.open()) Fail(id, cause);
}

// Two processes with one rank belong to two jobs, and neither can tell whose the other ranks are.
void Staff::RefuseDuplicate(FramedConnection& client, const std::string& who) {
  const std::string cause =
      absl::StrCat("has a duplicate, ", Printable(who), ", so two jobs may have mixed; give each ",
                   "process a rank of its own, and each job its own HCCLX_JOB_TOKEN");
  FailAll(Error(HCCL_E_PARA, cause));
  client.Send(
      absl::StrCat(Describe(roster.rank, roster.self().host_name, roster.self().pid), " ", cause));
}

void Staff::Admit(const Hello& hello, Fd socket) {
  if (hello.purpose == Hello::kStatus || hello.purpose == Hello::kDuplicate) {
    const auto serve =
        hello.purpose == Hello::kStatus ? &Staff::ServeStatus : &Staff::RefuseDuplicate;
    local_clients_.push_back(FramedConnection::Adopt(
        reactor, std::move(socket),
        {.on_frame = std::bind_front(serve, this),
         .on_close = [this](FramedConnection& client, const absl::Status& /*why*/) {
           local_clients_.remove(client.shared_from_this());
         }}));
  } else if (hello.from >= roster.members.size()) {
    return;
  } else if (hello.purpose == Hello::kControl) {
    exchange.Adopt(hello.from, std::move(socket));
    // A rank without descriptors may have had no connection to send that on.
    if (!job_failure_) return;
    wire::Note note;
    *note.mutable_verdict() = *job_failure_;
    exchange.Send(hello.from, note);
  } else if (hello.purpose < Hello::kControl) {
    const Book* book = shelf.Find(hello.communicator);
    if (book == nullptr || !book->closed()) {
      link_connector.Accept(hello, roster.members[hello.from].endpoint, std::move(socket));
    }
  }
}

void Staff::Dispatch(uint32_t from, const wire::Note& note) {
  switch (note.kind_case()) {
    case wire::Note::kQuestion: {
      const wire::Question& question = note.question();
      wire::Note reply;
      if (question.has_ballot()) {
        *reply.mutable_answer()->mutable_vote() = shrinker.Vote(from, question.ballot());
      } else {
        *reply.mutable_answer() = shelf.Answer(question);
        if (question.link_is_full()) inquiry.Drain(question.communicator(), question.asker());
      }
      reply.mutable_answer()->set_id(question.id());
      return exchange.Send(from, reply);
    }
    case wire::Note::kLoss:
      return ring.Learn(note.loss());
    case wire::Note::kVerdict:
      return ring.Learn(note.verdict());
    case wire::Note::kComplaint:
      return inquiry.Hear(note.complaint());
    case wire::Note::kMuster:
      return barriers.Hear(from, note.muster());
    case wire::Note::kDecision:
      return shrinker.Decide(note.decision());
    default:
      return;
  }
}

void Staff::ServeStatus(FramedConnection& client, const std::string& frame) {
  wire::StatusRequest request;
  if (!request.ParseFromString(frame)) return;
  std::vector<uint32_t> ranks(request.survey() ? roster.members.size() : 0);
  std::iota(ranks.begin(), ranks.end(), 0);
  wire::Question question;
  question.set_everything(true);
  question.set_depth(request.depth());
  exchange.Ask(ranks, question, kSurveyWithin,
               [this, ranks, weak = client.weak_from_this()](const Exchange::Answers& answers) {
                 wire::JobStatus job;
                 job.set_job(roster.job);
                 for (const uint32_t rank : ranks) {
                   wire::RankStatus& status = *job.add_ranks();
                   status.set_host(roster.members[rank].host_name);
                   status.set_pid(roster.members[rank].pid);
                   status.set_device(roster.members[rank].device);
                   if (const wire::Loss* loss = exchange.LossOf(rank))
                     *status.mutable_loss() = *loss;
                   status.set_answered(answers.contains(rank));
                   if (status.answered()) *status.mutable_reports() = answers.at(rank).reports();
                 }
                 if (const auto framed = weak.lock()) framed->Send(job.SerializeAsString());
               });
}

}  // namespace hcclx
