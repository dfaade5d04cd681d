#include "plugin/tensorflow/negotiator.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "base/hash.h"
#include "hccl/hcclx_fusion.h"
#include "plugin/tensorflow/runs.h"

namespace hcclx::tf {
namespace {

using std::chrono_literals::operator""us;
using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

constexpr Clock::duration kShortestPause = 100us;
constexpr Clock::duration kLongestPause = 20ms;
constexpr int kIdlePerPause = 16;
constexpr Clock::duration kCheckEvery = 100ms;
constexpr size_t kInHeader = 3;  // The header then travels within a message's descriptor.
constexpr size_t kMostNamed = 3;

// When the runtime warns too.
Clock::duration LongWait(Clock::duration timeout) {
  return std::min<Clock::duration>(timeout / 3, 60s);
}

// Such as "ranks 0-2, 5".
std::string RanksText(const std::vector<bool>& ranks, bool wanted) {
  std::string text;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    if (ranks[rank] != wanted) continue;
    const size_t first = rank;
    while (rank + 1 < ranks.size() && ranks[rank + 1] == wanted) ++rank;
    text += (text.empty() ? "" : ", ") + std::to_string(first);
    if (rank > first) text.append("-").append(std::to_string(rank));
  }
  return (std::count(ranks.begin(), ranks.end(), wanted) == 1 ? "rank " : "ranks ") + text;
}

// Each text once, with the ranks that gave it.
std::string Summary(const std::vector<Status>& reports) {
  std::string summary;
  for (auto report = reports.begin(); report != reports.end(); ++report) {
    if (std::ranges::find(reports, report->text, &Status::text) != report) continue;
    std::vector<bool> ranks;
    ranks.reserve(reports.size());
    for (const Status& other : reports) ranks.push_back(other.text == report->text);
    summary += (summary.empty() ? "" : "; ") + report->text + " on " + RanksText(ranks, true);
  }
  return summary;
}

}  // namespace

struct Negotiator::Header {
  uint32_t count = 0;
  uint16_t blocked = 0;
  uint16_t timed_out = 0;
  Announcement first[kInHeader] = {};
};

Negotiator::Negotiator(std::string name, const Group& group, Clock::duration timeout)
    : name_(std::move(name)), group_(group), timeout_(timeout), thread_([this] { Main(); }) {}

void Negotiator::Submit(std::shared_ptr<Request> request) {
  if (!failure_.ok()) throw Failure(failure_.code, failure_.text);
  request->queued_at = Clock::now();
  *request->stage = Stage::kWaitingForBucket;
  const uint64_t id = request->bucket;
  const bool complete = id == 0 || request->completes_bucket;
  Requests& bucket = buckets_[id];
  bucket.push_back(std::move(request));
  if (complete || bucket.size() == 1) changed_.notify_all();
  if (!complete) return;
  Queue(bucket);
  buckets_.erase(id);
}

// In the plan's order, so that a fused sum has the same bits in every run.
void Negotiator::Queue(Requests& bucket) {
  std::ranges::sort(bucket, {}, [](const auto& request) { return request->index; });
  for (std::shared_ptr<Request>& request : bucket) {
    *request->stage = Stage::kQueued;
    queue_.push_back(std::move(request));
  }
}

void Negotiator::QueueIncompleteBuckets() {
  for (auto& [id, bucket] : std::exchange(buckets_, {})) Queue(bucket);
}

bool Negotiator::Stop(std::unique_lock<std::mutex>& lock, Clock::time_point deadline) {
  stopping_ = true;
  changed_.notify_all();
  return changed_.wait_until(lock, deadline, [&] { return !failure_.ok(); });
}

void Negotiator::Main() {
  pthread_setname_np(pthread_self(), "hcclx-tf");
  on_own_thread = true;
  Requests left;
  Status failure = StatusOf([&] {
    stream_ = std::make_unique<Stream>(group_);
    for (Header header; AwaitRound(header, left); header = {}) {
      Round(header, left);
      left.clear();
      RunMatched();
    }
  });
  // Peers may be waiting for a call that this rank could not make.
  if (!failure.ok() && !failed_everywhere_) HcclxCommAbort(group_.comm);
  stream_ = nullptr;

  std::unique_lock lock(Mutex());
  if (stopping_) failure = {kCancelled, "group \"" + name_ + "\" was shut down"};
  failure_ = failure;
  QueueIncompleteBuckets();
  left.insert(left.end(), queue_.begin(), queue_.end());
  queue_.clear();
  changed_.notify_all();
  lock.unlock();
  for (const auto& [id, entry] : std::exchange(table_, {})) left.push_back(entry.own);
  for (const Entry& entry : std::exchange(matched_, {})) left.push_back(entry.own);
  for (const std::shared_ptr<Request>& request : left) {
    if (request != nullptr) request->Finish(failure);
  }
}

bool Negotiator::AwaitRound(Header& header, Requests& fresh) {
  std::unique_lock lock(Mutex());
  // With nothing new, a rank that others wait for pauses, and they wait for it in the allgather.
  if (own_entries_ > 0 && own_entries_ < table_.size()) {
    const Clock::duration idle = Clock::now() - changed_at_;
    changed_.wait_for(lock, std::clamp(idle / kIdlePerPause, kShortestPause, kLongestPause),
                      [&] { return !queue_.empty(); });
  }
  while (true) {
    // In case a node depends on its own bucket in a way that the graph does not show.
    for (auto at = buckets_.begin(); at != buckets_.end();) {
      const bool late = Clock::now() - at->second.front()->queued_at > LongWait(timeout_);
      if (late) Queue(at->second);
      at = late ? buckets_.erase(at) : std::next(at);
    }
    if (!queue_.empty() || own_entries_ > 0) break;
    if (stopping_) return false;
    if (buckets_.empty()) {
      changed_.wait(lock);
    } else {
      changed_.wait_for(lock, kCheckEvery);
    }
  }
  const Clock::time_point now = Clock::now();
  const bool blocked = queue_.empty() && Runs::Get().BlockedOn(name_, now - changed_at_);
  if (blocked) QueueIncompleteBuckets();  // Peers may be waiting for their nodes.
  fresh.swap(queue_);
  for (const std::shared_ptr<Request>& request : fresh) *request->stage = Stage::kAnnounced;
  header.count = fresh.size();
  header.blocked = blocked && fresh.empty();
  header.timed_out = CheckWaits(now);
  return true;
}

// Warns of a long wait. True if one has reached the timeout.
bool Negotiator::CheckWaits(Clock::time_point now) {
  if (now - checked_at_ < kCheckEvery) return false;
  checked_at_ = now;
  bool warned = false;
  for (auto& [id, entry] : table_) {
    if (entry.own == nullptr || !entry.own->awaited) continue;
    const Clock::duration waited = now - entry.own->queued_at;
    if (waited > timeout_) return true;
    if (waited < LongWait(timeout_) || std::exchange(entry.warned, true)) continue;
    if (std::exchange(warned, true)) continue;
    std::fprintf(stderr, "hcclx[%d] warning: %s has waited %.1f s for %s of group \"%s\"\n",
                 getpid(), entry.own->node->name.c_str(),
                 std::chrono::duration<double>(waited).count(),
                 RanksText(entry.announced, false).c_str(), name_.c_str());
  }
  return false;
}

template <typename T>
std::vector<T> Negotiator::AllGather(std::span<const T> own) {
  std::vector<T> all(own.size() * group_.size);
  Check(HcclxSetCallLabel("negotiation"));
  Check(HcclAllGather(const_cast<T*>(own.data()), all.data(), own.size_bytes(), HCCL_DATA_TYPE_INT8,
                      group_.comm, stream_->handle()));
  stream_->Wait();
  return all;
}

void Negotiator::Round(Header& header, const Requests& fresh) {
  std::vector<Announcement> rest;
  for (size_t i = 0; i < fresh.size(); ++i) {
    const Request& request = *fresh[i];
    const uint32_t arguments =
        request.error.ok() ? StableHash(request.operands.description) >> 32 | 1 : 0;
    (i < kInHeader ? header.first[i] : rest.emplace_back()) = {request.id, arguments,
                                                               request.failed_runs, request.bucket};
  }
  const std::vector<Header> headers = AllGather<Header>({&header, 1});
  const size_t most = std::ranges::max(headers, {}, &Header::count).count;
  const bool timed_out = std::ranges::any_of(headers, &Header::timed_out);
  if (timed_out || std::ranges::all_of(headers, &Header::blocked)) {
    const Status stall = ExplainStall(timed_out);
    failed_everywhere_ = true;
    throw Failure(stall.code, stall.text);
  }
  if (most == 0) return;
  if (most > kInHeader) {
    rest.resize(most - kInHeader);
    rest = AllGather<Announcement>(rest);
  }
  changed_at_ = Clock::now();
  for (uint32_t rank = 0; rank < group_.size; ++rank) {
    for (size_t i = 0; i < headers[rank].count; ++i) {
      Enter(
          rank,
          i < kInHeader ? headers[rank].first[i] : rest[rank * (most - kInHeader) + i - kInHeader],
          rank == group_.rank ? fresh[i] : nullptr);
    }
  }
}

void Negotiator::Enter(uint32_t rank, const Announcement& announcement,
                       std::shared_ptr<Request> own) {
  auto [at, end] = table_.equal_range(announcement.id);
  while (at != end && at->second.announced[rank]) ++at;
  if (at == end) {
    at = table_.emplace(announcement.id, Entry{announcement, std::vector<bool>(group_.size)});
  }
  Entry& entry = at->second;
  entry.announced[rank] = true;
  entry.same_arguments &= announcement.arguments == entry.first.arguments;
  entry.same_failed_runs &= announcement.failed_runs == entry.first.failed_runs;
  entry.same_bucket &= announcement.bucket == entry.first.bucket;
  if (own != nullptr) {
    entry.own = std::move(own);
    ++own_entries_;
  }
  if (++entry.ranks < group_.size) return;
  matched_.push_back(std::move(entry));
  table_.erase(at);
  --own_entries_;
}

void Negotiator::RunMatched() {
  std::vector<Requests> calls;
  std::map<uint64_t, size_t> call_of_bucket;
  for (const Entry& entry : matched_) {
    if (!entry.same_failed_runs) {
      const Status status = ExplainFailedRuns(*entry.own);
      failed_everywhere_ = true;
      throw Failure(status.code, status.text);
    }
    if (!entry.same_arguments) {
      entry.own->Finish(ExplainMismatch(*entry.own));
    } else if (!entry.own->error.ok()) {
      entry.own->Finish(entry.own->error);
    } else {
      size_t call = calls.size();
      if (entry.same_bucket && entry.first.bucket != 0) {
        call = call_of_bucket.try_emplace(entry.first.bucket, call).first->second;
      }
      if (call == calls.size()) calls.emplace_back();
      calls[call].push_back(entry.own);
    }
  }
  for (const Requests& requests : calls) RunTogether(requests);
  matched_.clear();
}

void Negotiator::RunTogether(const Requests& requests) {
  {
    const std::lock_guard lock(Mutex());
    for (const std::shared_ptr<Request>& request : requests) *request->stage = Stage::kRunning;
  }
  const Request& first = *requests.front();
  // The runtime compares labels, and shows them in diagnoses and traces.
  std::string label = first.node->key;
  if (requests.size() > 1) label += " and " + std::to_string(requests.size() - 1) + " more";
  Check(HcclxSetCallLabel(label.c_str()));

  HcclResult result = HCCL_SUCCESS;
  if (requests.size() == 1) {
    result = first.operands.Enqueue(*first.node, *stream_);
  } else {
    std::vector<HcclxFusedTensor> tensors;
    size_t bytes = 0;
    for (const std::shared_ptr<Request>& request : requests) {
      const Operands& operands = request->operands;
      tensors.push_back({operands.input, operands.output, operands.count});
      bytes += operands.input_bytes;
    }
    if (workspace_.size() < bytes) workspace_ = std::vector<std::byte>(bytes);
    result =
        HcclxFusedAllReduce(tensors.data(), tensors.size(), first.operands.type, HCCL_REDUCE_SUM,
                            workspace_.data(), bytes, group_.comm, stream_->handle());
  }
  Status status;
  if (result == HCCL_E_NOT_SUPPORT) {
    status = {kUnimplemented, RecentError()};  // All ranks refuse it, so the group can go on.
  } else {
    Check(result);
  }
  stream_->Wait();
  for (const std::shared_ptr<Request>& request : requests) request->Finish(status);
}

std::vector<Status> Negotiator::Exchange(const Status& own) {
  struct Report {
    int32_t code;
    char text[508];
  } report = {own.code, {}};
  own.text.copy(report.text, sizeof(report.text) - 1);
  // Python cannot show a text whose last UTF-8 character is cut.
  for (size_t end = sizeof(report.text) - 1; report.text[--end] & 0x80;) {
    report.text[end] = '\0';
    if (end == 0) break;
  }
  std::vector<Status> all;
  for (const Report& theirs : AllGather<Report>({&report, 1})) {
    all.push_back({theirs.code, theirs.text});
  }
  return all;
}

// A peer's error keeps its code, so that all ranks see the OutOfRangeError that ends an epoch.
Status Negotiator::ExplainMismatch(const Request& request) {
  const std::vector<Status> reports =
      Exchange(request.error.ok() ? Status{kOk, request.operands.description} : request.error);
  if (!request.error.ok()) return request.error;
  const auto failed = std::ranges::find_if_not(reports, &Status::ok);
  if (failed == reports.end()) return {kInvalidArgument, "the ranks disagree: " + Summary(reports)};
  return {failed->code, "the run failed on rank " + std::to_string(failed - reports.begin()) +
                            " of group \"" + name_ + "\": " + failed->text};
}

Status Negotiator::ExplainFailedRuns(const Request& request) {
  return {kFailedPrecondition, "the ranks of group \"" + name_ +
                                   "\" may be in different steps, because " + request.node->key +
                                   " follows different numbers of failed runs: " +
                                   Summary(Exchange({kOk, std::to_string(request.failed_runs)})) +
                                   ". Shut down and start again on every rank"};
}

Status Negotiator::ExplainStall(bool timed_out) {
  std::vector<std::string> names;
  for (const auto& [id, entry] : table_) {
    if (entry.own != nullptr) names.push_back(entry.own->node->key);
  }
  std::ranges::sort(names);
  std::string waits = names.empty() ? "nothing" : names.front();
  for (size_t i = 1; i < std::min(names.size(), kMostNamed); ++i) waits += ", " + names[i];
  if (names.size() > kMostNamed) {
    waits += " and " + std::to_string(names.size() - kMostNamed) + " more";
  }
  const std::string where = "the ranks of group \"" + name_ +
                            "\" wait in different nodes: " + Summary(Exchange({kOk, waits}));
  if (timed_out) return {kDeadlineExceeded, "timed out (HCCL_EXEC_TIMEOUT), because " + where};
  return {kFailedPrecondition,
          "deadlock: " + where + ". Build and fetch the same collectives on every rank"};
}

}  // namespace hcclx::tf
