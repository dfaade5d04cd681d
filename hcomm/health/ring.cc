#include "hcomm/health/ring.h"

#include <algorithm>

#include "base/log.h"

namespace hcclx {
namespace {

constexpr size_t kNeighboursEachWay = 2;
constexpr size_t kMostVerdicts = 4096;
constexpr Duration kGoodbyeWithin = std::chrono::milliseconds(600);
constexpr int kFewestTicks = 8;
constexpr int kFewestIdleTicks = 3;
constexpr Duration kLongestTick = std::chrono::seconds(1);
// Waking is nearly all that an idle rank costs, so a whole idle job beats only this often. A rank
// that waits for a peer asks it directly, so this delays only the news that nobody is waiting for.
constexpr Duration kIdleTickPerRank = std::chrono::milliseconds(40);
constexpr Duration kLongestIdleTick = std::chrono::seconds(10);

wire::Note NoteOf(const wire::Loss& loss) {
  wire::Note note;
  *note.mutable_loss() = loss;
  return note;
}

wire::Note NoteOf(const wire::Verdict& verdict) {
  wire::Note note;
  *note.mutable_verdict() = verdict;
  return note;
}

}  // namespace

Ring::Ring(Reactor& reactor, const Roster& roster, Exchange& exchange, Shelf& shelf,
           Duration timeout)
    : reactor_(reactor),
      roster_(roster),
      exchange_(exchange),
      shelf_(shelf),
      timeout_(timeout),
      tick_(std::min(timeout / kFewestTicks, kLongestTick)),
      idle_tick_(std::clamp<Duration>(kIdleTickPerRank * std::ssize(roster.members), tick_,
                                      std::min(timeout / kFewestIdleTicks, kLongestIdleTick))) {}

void Ring::Start(std::function<void(const std::shared_ptr<Book>&)> on_beat) {
  on_beat_ = std::move(on_beat);
  for (const uint32_t rank : Neighbours(/*ahead=*/false)) neighbours_.insert(rank);
  for (const uint32_t rank : Neighbours(/*ahead=*/true)) {
    neighbours_.insert(rank);
    exchange_.Ping(rank);
  }
  TickAfter(tick_);
}

std::vector<uint32_t> Ring::Neighbours(bool ahead) const {
  const size_t size = roster_.members.size();
  std::vector<uint32_t> ranks;
  for (size_t step = 1; step < size && ranks.size() < kNeighboursEachWay; ++step) {
    const uint32_t rank = (roster_.rank + (ahead ? step : size - step)) % size;
    if (!exchange_.lost(rank)) ranks.push_back(rank);
  }
  return ranks;
}

// What was sent to a lost neighbour may have gone no further, so its successor hears it all again.
void Ring::Repair() {
  for (const bool ahead : {true, false}) {
    for (const uint32_t rank : Neighbours(ahead)) {
      if (!neighbours_.insert(rank).second) continue;
      exchange_.Ping(rank);
      for (const auto& [lost, loss] : exchange_.losses()) {
        if (loss.kind() == wire::Loss::DIED || loss.kind() == wire::Loss::SILENT) {
          exchange_.Send(rank, NoteOf(loss));
        }
      }
      for (const wire::Verdict& verdict : verdicts_) exchange_.Send(rank, NoteOf(verdict));
    }
  }
}

void Ring::Spread(const wire::Note& note) {
  for (const uint32_t rank : neighbours_) exchange_.Send(rank, note);
}

void Ring::Learn(const wire::Loss& loss) {
  const uint32_t rank = loss.job_rank();
  const bool silent = loss.kind() == wire::Loss::SILENT;
  if (rank >= roster_.members.size() || (rank == roster_.rank && !silent)) return;
  if (silent && distrusted_.contains(loss.witness())) return;
  // If it ever comes back, this is the first thing that it reads.
  if (silent && loss.witness() == roster_.rank) exchange_.Send(rank, NoteOf(loss));
  if (!exchange_.WriteOff(loss)) return;
  neighbours_.erase(rank);
  if (loss.kind() == wire::Loss::ENDED) {
    AwaitGoodbye(loss);
  } else {
    Spread(NoteOf(loss));
  }
  Repair();
  for (const auto& [id, book] : shelf_.open()) book->Accept(loss);
}

// A refused connection does not say how a rank went. But one that leaves always tells the
// neighbours that it began with, so these can tell a death from the lack of a goodbye.
void Ring::AwaitGoodbye(wire::Loss loss) {
  const size_t size = roster_.members.size();
  const size_t ahead = (loss.job_rank() + size - roster_.rank) % size;
  if (std::min(ahead, size - ahead) > kNeighboursEachWay) return;
  loss.set_kind(wire::Loss::DIED);
  reactor_.After(kGoodbyeWithin, [this, loss] { Learn(loss); });
}

bool Ring::judged(uint64_t communicator) const {
  return std::ranges::count(verdicts_, communicator, &wire::Verdict::communicator) > 0;
}

void Ring::Learn(const wire::Verdict& verdict) {
  if (!judged(verdict.communicator())) {
    verdicts_.push_back(verdict);
    if (verdicts_.size() > kMostVerdicts) verdicts_.pop_front();
    Spread(NoteOf(verdict));
  }
  if (Book* book = shelf_.Find(verdict.communicator())) book->Accept(verdict);
}

void Ring::Brief(Book& book) const {
  for (const wire::Verdict& verdict : verdicts_) {
    if (verdict.communicator() == book.membership.id) book.Accept(verdict);
  }
  for (const auto& [rank, loss] : exchange_.losses()) book.Accept(loss);
}

void Ring::SayGoodbye(bool exiting) {
  // A program that exits without destroying has no call left to fail.
  for (const auto& [id, book] : shelf_.open()) {
    if (book->tally.failed_here) continue;
    if (const auto verdict = book->CompareCalls({}).verdict) Learn(*verdict);
    if (const absl::Status error = book->Disagreement(); !error.ok())
      Log(LogLevel::kError, error.message());
  }
  wire::Loss loss = shelf_.Testament();
  loss.set_job_rank(roster_.rank);
  loss.set_kind(wire::Loss::LEFT);
  loss.set_exited(exiting);
  for (const uint32_t rank : neighbours_) exchange_.Connect(rank);
  exchange_.SendEverywhere(NoteOf(loss));
}

void Ring::TickAfter(Duration length) {
  reactor_.After(length, [this, length] { Tick(length); });
}

// A tick adds no more silence than its own length, however late it comes. A rank that was itself
// stopped or starved therefore accuses nobody when it comes back.
void Ring::Tick(Duration length) {
  const std::map<uint32_t, Duration> overdue = exchange_.CountSilence(length);
  bool idle = overdue.empty() || timeout_ == kForever;
  for (const auto& [id, book] : shelf_.open()) {
    idle &= !book->Sample();
    on_beat_(book);
  }
  TickAfter(idle ? idle_tick_ : tick_);
  if (timeout_ == kForever) return;
  for (const auto& [rank, silence] : overdue) {
    if (silence < timeout_ || rank == roster_.rank) {
      exchange_.Ping(rank);
      continue;
    }
    wire::Loss loss;
    loss.set_job_rank(rank);
    loss.set_kind(wire::Loss::SILENT);
    loss.set_witness(roster_.rank);
    loss.set_seconds(Seconds(timeout_));
    Learn(loss);
  }
  for (const uint32_t rank : Neighbours(/*ahead=*/true)) {
    if (!overdue.contains(rank)) exchange_.Ping(rank);
    // The second neighbour matters only if the first falls silent.
    if (idle) break;
  }
}

}  // namespace hcclx
