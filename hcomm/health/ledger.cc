#include "hcomm/health/ledger.h"

#include <future>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "hcomm/health/board.h"
#include "hcomm/health/staff.h"

namespace hcclx {
namespace {

constexpr Duration kReportStallAfter = std::chrono::milliseconds(200);

constexpr Duration kListQueueEvery = std::chrono::milliseconds(500);

std::vector<QueuedCall> CallsQueuedOn(const Stream& stream) {
  constexpr size_t kMostTasks = 4096;
  std::vector<QueuedCall> calls;
  stream.VisitWaiting(kMostTasks, [&](const Task& task) {
    const auto* own = dynamic_cast<const CommTask*>(&task);
    if (const auto call = own == nullptr ? std::nullopt : own->AsQueued()) calls.push_back(*call);
  });
  return calls;
}

absl::Status Inherited() {
  return Error(HCCL_E_UNAVAIL, "a communicator cannot be used in a forked child; create a new one");
}

// Runs `start` on the node's thread, and waits until the function that it is given is called.
template <typename Result, typename Start>
Result Await(Staff& staff, const Start& start) {
  const auto promise = std::make_shared<std::promise<Result>>();
  std::future<Result> result = promise->get_future();
  staff.reactor.Post([promise, start] {
    start([promise](Result value) { promise->set_value(std::move(value)); });
  });
  return result.get();
}

}  // namespace

std::shared_ptr<Ledger> Ledger::Open(std::shared_ptr<Node> node, Membership membership,
                                     Duration exec_timeout) {
  Staff& staff = node->staff();
  auto book = std::make_shared<Book>(staff.roster, std::move(membership), exec_timeout,
                                     staff.heartbeat_timeout);
  book->tally.troubled = staff.saboteur.armed();
  ProcessWide<Board>().Pin(*book);
  staff.reactor.Post([&staff, book] {
    staff.shelf.Add(book);
    staff.ring.Brief(*book);
  });
  return std::make_shared<Ledger>(std::move(node), std::move(book));
}

Ledger::Ledger(std::shared_ptr<Node> node, std::shared_ptr<Book> book)
    : node_(std::move(node)),
      book_(std::move(book)),
      tally_(book_->tally),
      membership_(book_->membership) {}

Ledger::~Ledger() { Close(); }

void Ledger::SetExecTimeout(Duration timeout) { book_->exec_timeout = timeout; }

void Ledger::AddLink(Lane lane, uint32_t peer, const char* transport, const Link& link) {
  book_->AddLink(lane, peer, transport, link);
}

void Ledger::SetDrain(std::function<bool(uint32_t)> drain) {
  if (!node_->inherited()) book_->SetDrain(std::move(drain));
}

absl::Status Ledger::CompareLastCalls() {
  Staff& staff = node_->staff();
  return Await<absl::Status>(
      staff, [&staff, book = book_](const std::function<void(absl::Status)>& done) {
        staff.inquiry.CompareLastCalls(book, [book, done] { done(book->Disagreement()); });
      });
}

absl::StatusOr<bool> Ledger::MayRun(const Call& call) {
  if (book_->Forbids(call)) return Condemn(call);
  const std::optional<Duration> held = node_->staff().saboteur.Hold(membership_.id, call);
  if (!held) return true;
  if (error().ok() && *held - Book::kLastToTimeOut < book_->exec_timeout.load()) return false;
  Fail(Error(HCCL_E_TIMEOUT, "HCCLX_FAULT held a call back for ", InSeconds(*held)));
  return Condemn(call);
}

absl::Status Ledger::Condemn(const Call& call) {
  const bool first = book_->Condemn(call);
  absl::Status failure = book_->error();
  if (first) {
    ProcessWide<Board>().SetLastError(book_->device(), std::string(failure.message()));
    Log(LogLevel::kError, failure.message());
  }
  return failure;
}

absl::Status Ledger::error() const {
  if (!troubled()) return absl::OkStatus();
  return node_->inherited() ? Inherited() : book_->error();
}

void Ledger::Fail(absl::Status cause) {
  if (node_->inherited()) return;
  if (auto verdict = book_->GiveUp(std::move(cause))) node_->staff().Announce(*verdict);
}

absl::Status Ledger::HostBarrier(int32_t timeout_ms) {
  if (node_->inherited()) return Inherited();
  const Duration timeout =
      timeout_ms < 0 ? book_->exec_timeout.load() : std::chrono::milliseconds(timeout_ms);
  const std::lock_guard lock(barrier_mutex_);
  HCCLX_RETURN_IF_ERROR(error());
  Staff& staff = node_->staff();
  return Await<absl::Status>(staff, [&staff, book = book_, timeout](Barriers::Done done) {
    staff.barriers.Enter(book, timeout, std::move(done));
  });
}

absl::StatusOr<Membership> Ledger::Shrink(Duration timeout) {
  if (node_->inherited()) return Inherited();
  const std::lock_guard lock(shrink_mutex_);
  if (shrunk_) {
    return Error(HCCL_E_PARA, "communicator ", Quoted(membership_.name),
                 " has been shrunk already; shrink the one that replaced it");
  }
  Fail(Error(HCCL_E_REMOTE, "HcclxCommShrink was called"));
  Staff& staff = node_->staff();
  auto result = Await<absl::StatusOr<Membership>>(
      staff, [&staff, book = book_, timeout](Shrinker::Done done) {
        staff.shrinker.Begin(book, timeout, std::move(done));
      });
  shrunk_ = result.ok();
  return result;
}

void Ledger::BeginClosing() { book_->closing = true; }

void Ledger::Close() {
  if (node_->inherited() || !book_->Close()) return;
  ProcessWide<Board>().Unpin(*book_);
  Staff& staff = node_->staff();
  staff.reactor.Post([&staff, id = membership_.id] {
    staff.shelf.Retire(id);
    staff.link_connector.Forget(id);
  });
}

absl::Status Vigil::Check(Ledger& ledger, const Call& call, const Obstacle& obstacle,
                          const Stream* stream) {
  const Clock::time_point now = CoarseNow();
  if (polls_ == kFreePolls) since_ = checked_ = now;
  if (now == checked_) return absl::OkStatus();
  // The poll that found the obstacle began after the previous check. `now` proves nothing: the
  // thread may have lost its core since, and the obstacle be long gone.
  const Clock::time_point blocked_at = std::exchange(checked_, now);

  Book& book = *ledger.book_;
  Staff& staff = ledger.node_->staff();
  if (obstacle.kind != Obstacle::Kind::kQueued)
    book.CountWait(now - blocked_at, blocked_at == since_);
  const bool fresh = stall_ == nullptr;
  if (fresh) {
    const bool broken = obstacle.link != nullptr && !obstacle.link->failure().ok();
    if (now - since_ < kReportStallAfter && !obstacle.final() && !broken && !ledger.troubled()) {
      return absl::OkStatus();
    }
    stall_ = book.OpenStall(call, obstacle.kind, since_);
  }

  if (stream != nullptr && now - stall_->listed_at > kListQueueEvery) {
    stall_->listed_at = now;
    book.SetQueuedBehind(*stall_, CallsQueuedOn(*stream));
  }
  Book::Ruling ruling = book.Judge(*stall_, obstacle, blocked_at);
  if (fresh || ruling.urgent) staff.reactor.Post([&staff] { staff.inquiry.Wake(); });
  if (!ruling.warning.empty()) Log(LogLevel::kAlways, "warning: ", ruling.warning);
  // The call fails only once the node has sent the verdict on, so that the others learn the cause
  // even if the program reacts by aborting.
  if (ruling.verdict) staff.Announce(*ruling.verdict);
  return ruling.fails ? ledger.Condemn(call) : absl::OkStatus();
}

void Vigil::Withdraw() {
  stall_->book->CloseStall(*stall_);
  stall_ = nullptr;
}

}  // namespace hcclx
