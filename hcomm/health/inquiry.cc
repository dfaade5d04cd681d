#include "hcomm/health/inquiry.h"

#include <algorithm>

namespace hcclx {
namespace {

using std::chrono_literals::operator""ms;

constexpr Duration kPause = 100ms;
constexpr Duration kAnswerWithin = 1000ms;
// A census waits this long for enough ranks to make the disputed call.
constexpr Duration kCensusLimit = 900ms;
constexpr Duration kCensusRound = 300ms;
constexpr Duration kCensusPause = 30ms;
// Longer than a blocked sender sleeps.
constexpr Duration kDrainWhileQuietFor = 20ms;

}  // namespace

void Inquiry::Wake() {
  bool stalled = false;
  for (const auto& [id, book] : shelf_.open()) {
    std::vector<Book::Errand> errands;
    stalled |= book->CollectErrands(errands);
    for (const Book::Errand& errand : errands) Run(book, errand);
  }
  if (!stalled || std::exchange(timer_set_, true)) return;
  reactor_.After(kPause, [this] {
    timer_set_ = false;
    Wake();
  });
}

void Inquiry::Run(const std::shared_ptr<Book>& book, const Book::Errand& errand) {
  const std::vector<uint32_t>& job_ranks = book->membership.job_ranks;
  if (errand.complaint) return Complain(*errand.complaint);
  exchange_.Ask({&job_ranks[errand.peer], 1}, errand.question, kAnswerWithin,
                [this, book, errand](const Exchange::Answers& answers) {
                  const wire::Answer* answer = answers.empty() ? nullptr : &answers.begin()->second;
                  if (book->Conclude(errand, answer)) Wake();
                });
}

void Inquiry::Complain(const wire::Complaint& complaint) {
  const auto judge = std::ranges::find_if(complaint.job_ranks(),
                                          [&](uint32_t rank) { return !exchange_.lost(rank); });
  wire::Note note;
  *note.mutable_complaint() = complaint;
  if (judge != complaint.job_ranks().end()) exchange_.Send(*judge, note);
}

void Inquiry::CompareLastCalls(const std::shared_ptr<Book>& book,
                               const std::function<void()>& done) {
  const std::optional<wire::Question> question = book->ComparisonDue();
  if (!question) return done();
  const Membership& membership = book->membership;
  const size_t size = membership.job_ranks.size();
  std::vector neighbours = {membership.job_ranks[(membership.rank + 1) % size]};
  if (size > 2) neighbours.push_back(membership.job_ranks[(membership.rank + size - 1) % size]);
  exchange_.Ask(
      neighbours, *question, kAnswerWithin,
      [this, book, done, neighbours](const Exchange::Answers& answers) {
        std::vector<wire::Report> reports;
        for (const auto& [rank, answer] : answers) {
          for (const wire::Report& report : answer.reports()) {
            if (report.has_verdict()) book->Accept(report.verdict());
            reports.push_back(report);
          }
        }
        // The goodbye of a neighbour that has just left may still be on its way round the ring.
        const bool awaits_goodbye = std::ranges::any_of(neighbours, [&](uint32_t rank) {
          return exchange_.lost(rank) && exchange_.LossOf(rank)->kind() == wire::Loss::ENDED;
        });
        reactor_.After(awaits_goodbye ? kPause : Duration(), [this, book, done, reports] {
          ring_.Brief(*book);
          const Book::Difference difference = book->CompareCalls(reports);
          if (!difference.verdict) return done();
          if (difference.complaint) Complain(*difference.complaint);
          AwaitVerdict(book, *difference.verdict,
                       After(difference.complaint ? kCensusLimit + kCensusRound : Duration()),
                       done);
        });
      });
}

void Inquiry::AwaitVerdict(const std::shared_ptr<Book>& book, const wire::Verdict& fallback,
                           Deadline deadline, const std::function<void()>& done) {
  if (!ring_.judged(book->membership.id) && Clock::now() < deadline) {
    return reactor_.After(kCensusPause,
                          [=, this] { AwaitVerdict(book, fallback, deadline, done); });
  }
  ring_.Learn(fallback);
  done();
}

void Inquiry::Drain(uint64_t communicator, uint32_t peer) {
  if (draining_.emplace(communicator, peer).second) KeepDraining(communicator, peer, Clock::now());
}

void Inquiry::KeepDraining(uint64_t communicator, uint32_t peer, Clock::time_point moved_at) {
  Book* book = shelf_.Find(communicator);
  const bool moved = book != nullptr && book->Drain(peer);
  if (moved) moved_at = Clock::now();
  if (Clock::now() - moved_at > kDrainWhileQuietFor) {
    draining_.erase({communicator, peer});
    return;
  }
  reactor_.After(moved ? Duration() : 1ms,
                 [=, this] { KeepDraining(communicator, peer, moved_at); });
}

void Inquiry::Hear(const wire::Complaint& complaint) {
  const auto in_job = [&](uint32_t rank) { return rank < roster_.members.size(); };
  if (!std::ranges::all_of(complaint.job_ranks(), in_job)) return;
  if (ring_.judged(complaint.communicator())) return;
  if (in_census_.insert(complaint.communicator()).second)
    TakeCensus(complaint, After(kCensusLimit));
}

void Inquiry::TakeCensus(const wire::Complaint& complaint, Deadline deadline) {
  wire::Question question;
  question.set_communicator(complaint.communicator());
  question.set_up_to(std::min(complaint.ours().sequence(), complaint.theirs().sequence()));
  question.set_depth(History::kCapacity);
  exchange_.Ask(SpanOf(complaint.job_ranks()), question, kCensusRound,
                [this, complaint, deadline](const Exchange::Answers& answers) {
                  Weigh(complaint, deadline, answers);
                });
}

void Inquiry::Weigh(const wire::Complaint& complaint, Deadline deadline,
                    const Exchange::Answers& answers) {
  const uint64_t communicator = complaint.communicator();
  const Dispute dispute = {ToCall(complaint.ours()), ToCall(complaint.theirs())};
  Census census;
  census.Add(complaint.rank(), dispute.ours);
  census.Add(complaint.peer(), dispute.theirs);
  for (const auto& [rank, answer] : answers) {
    if (const wire::Report* report = FindReport(answer.reports(), communicator))
      census.Add(*report);
  }
  for (const auto& [rank, loss] : exchange_.losses()) {
    if (const wire::Report* report = FindReport(loss.reports(), communicator)) census.Add(*report);
  }

  const Company company = {roster_, SpanOf(complaint.job_ranks())};
  const std::optional<Census::Finding> finding = census.Find(company);
  if (finding && !finding->certain && Clock::now() < deadline) {
    return reactor_.After(kCensusPause,
                          [this, complaint, deadline] { TakeCensus(complaint, deadline); });
  }
  wire::Verdict verdict;
  verdict.set_communicator(communicator);
  verdict.set_code(HCCL_E_PARA);
  verdict.set_text(finding ? finding->text
                           : Describe(dispute, company, complaint.rank(), complaint.peer()));
  verdict.set_from_sequence(finding ? finding->sequence : complaint.ours().sequence());
  in_census_.erase(communicator);
  ring_.Learn(verdict);
}

}  // namespace hcclx
