#include "hcomm/health/book.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace hcclx {

Book::Book(const Roster& roster, Membership members, Duration exec_limit,
           Duration heartbeat_timeout)
    : membership(std::move(members)),
      exec_timeout(exec_limit),
      roster_(roster),
      heartbeat_timeout_(heartbeat_timeout) {}

void Book::AddLink(Lane lane, uint32_t peer, const char* transport, const Link& link) {
  const std::lock_guard lock(mutex_);
  if (!closed_) links_.push_back({lane, peer, transport, &link});
}

bool Book::Close() {
  const std::lock_guard lock(mutex_);
  links_ = {};
  tally.troubled = true;
  return !std::exchange(closed_, true);
}

bool Book::closed() const {
  const std::lock_guard lock(mutex_);
  return closed_;
}

void Book::Accept(const wire::Verdict& verdict) {
  const std::lock_guard lock(mutex_);
  Settle(verdict);
}

void Book::Settle(const wire::Verdict& verdict) {
  if (verdict_) return;
  verdict_ = verdict;
  verdict_at_ = CoarseNow();
  tally.troubled = true;
}

void Book::Accept(const wire::Loss& loss) {
  const auto member = std::ranges::find(membership.job_ranks, loss.job_rank());
  if (member == membership.job_ranks.end()) return;
  const auto rank = static_cast<uint32_t>(member - membership.job_ranks.begin());
  const std::lock_guard lock(mutex_);
  Depart(rank, loss);
  if (rank == membership.rank) {
    Settle(NewVerdict(HCCL_E_REMOTE, absl::StrCat("the other ranks gave this one up: ",
                                                  Explain(*DepartureOf(rank)))));
  }
}

void Book::Accept(uint32_t rank, const wire::Answer& answer) {
  const wire::Report* report = FindReport(answer.reports(), membership.id);
  if (report == nullptr) return;
  const std::lock_guard lock(mutex_);
  if (report->has_verdict()) Settle(report->verdict());
  if (!report->closed()) return;
  wire::Loss loss;
  loss.set_kind(wire::Loss::LEFT);
  loss.set_last_error(answer.last_error());
  *loss.add_reports() = *report;
  Depart(rank, loss);
}

void Book::Depart(uint32_t rank, const wire::Loss& loss) {
  auto known = std::ranges::find(departures_, rank, &Departure::rank);
  if (known == departures_.end()) {
    departures_.push_back({rank, loss, CoarseNow()});
  } else if (loss.kind() > known->loss.kind()) {
    known->loss = loss;
  }
  if (FirstCasualty() != nullptr) tally.troubled = true;
}

const Book::Departure* Book::DepartureOf(uint32_t rank) const {
  const auto found = std::ranges::find(departures_, rank, &Departure::rank);
  return found == departures_.end() ? nullptr : &*found;
}

// A rank that left is no fault until a call needs it: that is how every job ends.
const Book::Departure* Book::FirstCasualty() const {
  for (const Departure& departure : departures_) {
    const wire::Loss::Kind kind = departure.loss.kind();
    if (kind == wire::Loss::DIED || kind == wire::Loss::SILENT) return &departure;
  }
  return nullptr;
}

std::string Book::Explain(const Departure& departure) const {
  const wire::Loss& loss = departure.loss;
  std::string text = absl::StrCat(company().Name(departure.rank), " ", Fate(loss));
  if (const wire::Report* report = FindReport(loss.reports(), membership.id)) {
    absl::StrAppend(&text, "; ", LastCall(*report));
  }
  if (!loss.last_error().empty())
    absl::StrAppend(&text, "; its last error was: ", loss.last_error());
  const Departure* first = FirstCasualty();
  if (first == nullptr || first >= &departure) return text;
  return absl::StrCat(Explain(*first), "; after that, ", text);
}

wire::Verdict Book::NewVerdict(HcclResult code, const std::string& text) const {
  const History& history = tally.history;
  wire::Verdict verdict;
  verdict.set_communicator(membership.id);
  verdict.set_code(code);
  verdict.set_text(text);
  verdict.set_from_sequence(
      std::max(history.completed(Lane::kCollective), history.completed(Lane::kBarrier)) + 1);
  return verdict;
}

std::optional<wire::Verdict> Book::GiveUp(absl::Status cause) {
  const std::lock_guard lock(mutex_);
  const bool news = !verdict_;
  if (const Departure* casualty = FirstCasualty()) {
    Settle(NewVerdict(HCCL_E_REMOTE, Explain(*casualty)));
  } else if (news) {
    Settle(NewVerdict(HCCL_E_REMOTE, absl::StrCat(company().Name(membership.rank),
                                                  " gave up: ", cause.message())));
    own_cause_ = std::move(cause);
  }
  tally.failed_here = true;
  return news ? verdict_ : std::nullopt;
}

std::optional<wire::Verdict> Book::BlameDeparted() const {
  const std::lock_guard lock(mutex_);
  if (departures_.empty()) return std::nullopt;
  const Departure* casualty = FirstCasualty();
  return NewVerdict(HCCL_E_REMOTE, Explain(casualty == nullptr ? departures_.front() : *casualty));
}

bool Book::Spares(const Call& call) const {
  if (closed_) return false;
  return !verdict_ || (!tally.failed_here && call.lane() != Lane::kMessage &&
                       call.signature.sequence < verdict_->from_sequence());
}

bool Book::Forbids(const Call& call) const {
  const std::lock_guard lock(mutex_);
  return !Spares(call);
}

bool Book::Condemn(const Call& call) {
  const std::lock_guard lock(mutex_);
  tally.failed_here = true;
  if (failed_call_) return false;
  failed_call_ = call;
  return !closed_;
}

absl::Status Book::error() const {
  const std::lock_guard lock(mutex_);
  const auto error = [&](int code, absl::string_view cause) {
    return Error(static_cast<HcclResult>(code),
                 failed_call_ ? absl::StrCat(Describe(*failed_call_), " on ") : "", "communicator ",
                 Quoted(membership.name), " failed: ", cause);
  };
  if (!own_cause_.ok()) return error(HcclCodeOf(own_cause_), own_cause_.message());
  if (verdict_) return error(verdict_->code(), verdict_->text());
  if (const Departure* casualty = FirstCasualty()) return error(HCCL_E_REMOTE, Explain(*casualty));
  if (closed_) return error(HCCL_E_UNAVAIL, "it was destroyed");
  return absl::OkStatus();
}

void Book::SetDrain(std::function<bool(uint32_t)> drain) {
  const std::lock_guard lock(drain_mutex_);
  drain_ = std::move(drain);
}

bool Book::Drain(uint32_t peer) {
  const std::lock_guard lock(drain_mutex_);
  return drain_ && peer < membership.job_ranks.size() && error().ok() && drain_(peer);
}

bool Book::EndsUncompared() const {
  const std::vector<Call> calls = tally.history.Read();
  const auto last = std::find_if(calls.rbegin(), calls.rend(),
                                 [](const Call& call) { return call.lane() != Lane::kMessage; });
  return last != calls.rend() && !last->needs_everyone();
}

std::optional<wire::Question> Book::ComparisonDue() {
  const std::lock_guard lock(mutex_);
  const uint64_t issued = tally.history.issued();
  if (verdict_ || FirstCasualty() != nullptr || membership.job_ranks.size() == 1)
    return std::nullopt;
  if (!closed_ && (std::exchange(compared_to_, issued) == issued || !EndsUncompared()))
    return std::nullopt;
  wire::Question question;
  question.set_communicator(membership.id);
  question.set_up_to(issued + 1);
  question.set_depth(kComparedCalls);
  return question;
}

Book::Difference Book::CompareCalls(std::vector<wire::Report> reports) const {
  const std::lock_guard lock(mutex_);
  if (verdict_) return {};
  for (const Departure& departure : departures_) {
    if (const wire::Report* report = FindReport(departure.loss.reports(), membership.id)) {
      reports.emplace_back(*report).set_closed(true);
    }
  }
  const std::vector<Call> calls = Calls();
  for (const wire::Report& report : reports) {
    if (const std::optional<Dispute> dispute = FindDispute(calls, report)) {
      return {
          ComplaintOf(*dispute, report.rank()),
          NewVerdict(HCCL_E_PARA, Describe(*dispute, company(), membership.rank, report.rank()))};
    }
  }
  for (const wire::Report& report : reports) {
    const uint64_t issued = tally.history.issued();
    if (!closed_ || !report.closed() || report.issued() == issued) continue;
    return {.verdict = NewVerdict(
                HCCL_E_PARA,
                absl::StrCat("the ranks disagree on the number of collectives: ",
                             company().Name(report.rank()), " ended after ", report.issued(),
                             ", but ", company().Name(membership.rank), " after ", issued))};
  }
  return {};
}

absl::Status Book::Disagreement() const {
  const absl::Status status = error();
  return HcclCodeOf(status) == HCCL_E_PARA ? status : absl::OkStatus();
}

bool Book::Sample() {
  constexpr double kHalfLifeSeconds = 30;
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = CoarseNow();
  const uint64_t activity = tally.history.added() + tally.history.endings();
  const bool active = std::exchange(activity_, activity) != activity;
  if (active) active_at_ = now;
  const double elapsed = Seconds(now - std::exchange(sampled_at_, now));
  const double kept = std::exp2(-elapsed / kHalfLifeSeconds);
  observed_seconds_ = (observed_seconds_ + elapsed) * kept;
  waited_seconds_ *= kept;
  waited_times_ *= kept;
  return active;
}

void Book::CountWait(Duration time, bool begins) {
  const std::lock_guard lock(mutex_);
  waited_seconds_ += Seconds(time);
  if (begins) ++waited_times_;
}

// A deep queue of later calls may have pushed a stalled one out of the history.
std::vector<Call> Book::Calls() const {
  std::vector<Call> calls = tally.history.Read();
  for (const Stall& stall : stalls_) {
    if (stall.call.lane() == Lane::kMessage) continue;
    if (std::ranges::find(calls, stall.call.signature, &Call::signature) == calls.end()) {
      calls.insert(calls.begin(), stall.call);
    }
  }
  return calls;
}

wire::Flow Book::FlowOf(const LinkEntry& entry) const {
  const Link::Traffic& traffic = entry.link->traffic();
  wire::Flow flow;
  flow.set_lane(static_cast<uint32_t>(entry.lane));
  flow.set_peer(entry.peer);
  flow.set_transport(entry.transport);
  flow.set_payload_sent(traffic.payload_sent);
  flow.set_wire_sent(traffic.wire_sent);
  flow.set_wire_received(traffic.wire_received);
  return flow;
}

wire::Wait Book::WaitOf(const Stall& stall) const {
  wire::Wait wait = stall.lead.wait;
  *wait.mutable_call() = ToEntry(stall.call);
  wait.set_communicator_name(membership.name);
  wait.set_seconds(Seconds(CoarseNow() - stall.since));
  if (wait.trail().empty()) {
    wait.add_trail()->set_text(Obstruction(stall));
    wait.mutable_trail(0)->add_stalls(stall.id);
  }
  return wait;
}

std::optional<wire::Wait> Book::LongestWait() const {
  const std::lock_guard lock(mutex_);
  const auto stall = std::ranges::find(stalls_, false, &Stall::queued);
  return stall == stalls_.end() ? std::nullopt : std::optional(WaitOf(*stall));
}

wire::Report Book::Report(const wire::Question& question) const {
  const std::lock_guard lock(mutex_);
  wire::Report report;
  report.set_communicator(membership.id);
  report.set_rank(membership.rank);
  report.set_closed(closed_);
  if (verdict_) *report.mutable_verdict() = *verdict_;
  report.set_issued(tally.history.issued());
  if (const Clock::time_point entered = entered_host_barrier; entered != kNever) {
    report.set_in_host_barrier(Seconds(Clock::now() - entered));
  }

  std::vector<Call> calls = Calls();
  if (!calls.empty()) *report.mutable_last() = ToEntry(calls.back());
  const auto current = std::ranges::find_if(calls, [&](const Call& call) {
    return call.lane() != Lane::kMessage && !call.skipped() &&
           call.signature.sequence > tally.history.completed(call.lane());
  });
  if (current != calls.end() && !tally.failed_here) *report.mutable_current() = ToEntry(*current);
  if (question.up_to() != 0) {
    std::erase_if(calls, [&](const Call& call) {
      return call.lane() == Lane::kMessage || call.signature.sequence > question.up_to();
    });
  }
  for (const Call& call : std::span(calls).last(std::min<size_t>(calls.size(), question.depth()))) {
    *report.add_calls() = ToEntry(call);
  }

  for (const Stall& stall : stalls_) {
    constexpr int kMostWaits = 64;
    if (!stall.queued() && report.waits_size() < kMostWaits) *report.add_waits() = WaitOf(stall);
  }
  for (const LinkEntry& entry : links_) {
    if (question.everything() || entry.peer == question.asker())
      *report.add_flows() = FlowOf(entry);
  }
  if (question.everything()) {
    report.set_name(membership.name);
    report.set_size(membership.job_ranks.size());
    report.set_unchanged(Seconds(CoarseNow() - active_at_));
    report.set_observed_seconds(observed_seconds_);
    report.set_waited_seconds(waited_seconds_);
    report.set_waited_times(waited_times_);
  }
  return report;
}

}  // namespace hcclx
