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
  if (errand.complaint) {
    const auto judge =
        std::ranges::find_if(job_ranks, [&](uint32_t rank) { return !exchange_.lost(rank); });
    wire::Note note;
    *note.mutable_complaint() = *errand.complaint;
    if (judge != job_ranks.end()) exchange_.Send(*judge, note);
    return;
  }
  exchange_.Ask({&job_ranks[errand.peer], 1}, errand.question, kAnswerWithin,
                [this, book, errand](const Exchange::Answers& answers) {
                  const wire::Answer* answer = answers.empty() ? nullptr : &answers.begin()->second;
                  if (book->Conclude(errand, answer)) Wake();
                });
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
