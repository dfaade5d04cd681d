#include "hcomm/comm/communicator.h"

#include <set>

#include "base/data_type.h"
#include "base/hash.h"
#include "base/log.h"
#include "base/text.h"
#include "hcomm/comm/tasks.h"
#include "hcomm/trace/traced_task.h"
#include "transport/device/context.h"

namespace hcclx {
namespace {

// A call up to this size starts on the caller's thread, and often ends there without being queued.
// On a card none does, because the caller would have to wait for the card.
constexpr uint64_t kStartAtOnce = 16 << 10;
// A running call notices a failure at its next poll. Only one behind a stalled task takes longer,
// and that has touched no buffer.
constexpr Duration kNoticeWithin = std::chrono::milliseconds(500);
// Ranks destroy a communicator at about the same time, and only then close each other's slots.
constexpr Duration kPeersCloseWithin = std::chrono::milliseconds(200);

struct Shape {
  Collective collective;
  bool per_rank;  // The larger buffer holds `count` elements for each rank.
  bool rooted;
};

// By Operation.
constexpr Shape kShapes[] = {
    {Collective::kAllReduce, false, false}, {Collective::kReduceScatter, true, false},
    {Collective::kAllGather, true, false},  {Collective::kBroadcast, false, true},
    {Collective::kReduce, false, true},     {Collective::kScatter, true, true},
    {Collective::kAllToAll, true, false},   {Collective::kReduceScatter, false, false},
    {Collective::kAllGather, false, false}, {Collective::kAllToAll, false, false},
    {Collective::kAllReduce, false, false}};

template <typename T>
uint64_t Mix(uint64_t hash, std::span<const T> values) {
  return StableHash({reinterpret_cast<const char*>(values.data()), values.size_bytes()}, hash);
}

uint64_t Mix(uint64_t hash, uint64_t value) { return Mix<uint64_t>(hash, {&value, 1}); }

// Waits until no call holds the fabric. Gives up when nothing has moved for `patience`, or sooner
// if the communicator has failed.
void AwaitCalls(const std::shared_ptr<Fabric>& fabric, Duration patience) {
  uint64_t seen = fabric->Activity();
  Clock::time_point moved_at = Clock::now();
  for (Backoff backoff; fabric.use_count() > 1; backoff.Pause()) {
    for (const auto& [handle, stream] : HandleTable<DeviceStream>::All()) {
      if (stream->polled()) stream->Nudge();
    }
    if (const uint64_t now = fabric->Activity(); now != std::exchange(seen, now)) {
      moved_at = Clock::now();
      backoff.Reset();
    }
    if (Clock::now() - moved_at > (fabric->ledger()->error().ok() ? patience : kNoticeWithin))
      return;
  }
}

absl::StatusOr<std::shared_ptr<Fabric>> OpenFabric(std::shared_ptr<Node> node,
                                                   Membership membership, const Settings& settings,
                                                   const Binding& binding) {
  HCCLX_ASSIGN_OR_RETURN(
      std::shared_ptr<Fabric> fabric,
      Fabric::Create(std::move(node), std::move(membership), settings, binding.gpu()));
  HCCLX_RETURN_IF_ERROR(JoinTrace(*fabric->ledger(), binding.device()));
  return fabric;
}

void Retire(const std::shared_ptr<Fabric>& fabric) {
  Ledger& ledger = *fabric->ledger();
  if (fabric.use_count() > 1) {
    ledger.Fail(Error(
        HCCL_E_TIMEOUT,
        "the communicator was destroyed or resumed, and its queued calls did not finish in time"));
  }
  ledger.Close();
  AwaitCalls(fabric, kNoticeWithin);
}

BufferRefs Retain(const CollectiveArguments& call) {
  return {RetainBuffer(call.send, call.send_bytes), RetainBuffer(call.receive, call.receive_bytes)};
}

BufferRefs Retain(const Transfer& transfer) {
  return {RetainBuffer(transfer.data, transfer.bytes)};
}

// The two places where a new task can go.
template <typename Arguments>
struct ToStream {
  template <typename T, typename... Args>
  [[gnu::always_inline]] absl::Status Add(const std::shared_ptr<Fabric>& fabric, bool small,
                                          Args&&... args) {
    const auto keep = [&](T& task) { task.Keep(fabric, stream, Retain(arguments)); };
    return stream.Start<T>(small, keep, *fabric->ledger(), std::forward<Args>(args)...);
  }

  Stream& stream;
  const Arguments& arguments;
};

struct ToGroup {
  template <typename T, typename... Args>
  absl::Status Add(const std::shared_ptr<Fabric>& fabric, bool /*small*/, Args&&... args) {
    auto made = std::make_unique<T>(*fabric->ledger(), std::forward<Args>(args)...);
    made->Keep(fabric, stream, buffers);
    task = std::move(made);
    return absl::OkStatus();
  }

  Stream& stream;
  const BufferRefs& buffers;
  std::unique_ptr<Task> task;
};

template <typename Work, typename Sink, typename... Args>
[[gnu::noinline]] absl::Status AddTraced(Sink& sink, Args&&... args) {
  return sink.template Add<TracedTask<CallTask<Work>>>(std::forward<Args>(args)...);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Create(std::shared_ptr<Node> node,
                                                                   Membership membership,
                                                                   Settings settings,
                                                                   Binding binding) {
  HCCLX_ASSIGN_OR_RETURN(std::shared_ptr<Fabric> fabric,
                         OpenFabric(std::move(node), std::move(membership), settings, binding));
  return std::make_shared<Communicator>(std::move(fabric), std::move(settings), std::move(binding));
}

Communicator::Communicator(std::shared_ptr<Fabric> fabric, Settings settings, Binding binding)
    : rank_(fabric->ledger()->membership().rank),
      size_(fabric->ledger()->membership().job_ranks.size()),
      job_rank_(fabric->ledger()->membership().job_ranks[rank_]),
      name_(fabric->ledger()->membership().name),
      settings_(std::move(settings)),
      binding_(std::move(binding)),
      queue_from_(binding_.gpu() == nullptr ? kStartAtOnce + 1 : 0),
      exec_timeout_(settings_.exec_timeout),
      fabric_(std::move(fabric)) {}

absl::Status Communicator::Destroyed() const {
  return Error(HCCL_E_PARA, "communicator ", Quoted(name_), " has been destroyed");
}

[[gnu::cold, gnu::noinline]] absl::Status Communicator::Refusal() const {
  if (closing_) return Destroyed();
  if (!suspended_) return fabric_->ledger()->error();
  return Error(HCCL_E_SUSPENDING, "communicator ", Quoted(name_),
               " is suspended; call HcclCommResume first");
}

template <typename Work, typename Sink, typename... Args>
[[gnu::always_inline]] inline absl::Status Communicator::SubmitWork(Sink& sink, bool small,
                                                                    Args&&... args) {
  if (Tracing()) [[unlikely]] {
    return AddTraced<Work>(sink, fabric_, small, binding_.device(), std::forward<Args>(args)...);
  }
  return sink.template Add<CallTask<Work>>(fabric_, small, std::forward<Args>(args)...);
}

[[gnu::cold, gnu::noinline]] void Communicator::LogEntry(const Call& call,
                                                         absl::string_view algorithm) const {
  Log(LogLevel::kAlways, "rank ", rank_, " of ", Quoted(name_), " calls ", Describe(call),
      algorithm.empty() ? "" : " by ", algorithm);
}

template <typename Sink>
absl::Status Communicator::Submit(const CollectiveArguments& arguments,
                                  std::unique_ptr<Baggage>& baggage, Sink&& sink) {
  const Shape shape = kShapes[static_cast<size_t>(arguments.operation)];
  const uint64_t bytes = arguments.count * SizeOf(arguments.type) * (shape.per_rank ? size_ : 1);
  Rounding rounding = Rounding::kNone;
  Determinism determinism = Determinism::kOff;
  if (arguments.kernel != nullptr) {
    if (IsFloat(arguments.type))
      rounding = IsHalfPrecision(arguments.type) ? Rounding::kHalf : Rounding::kFloat;
    determinism =
        settings_.determinism.value_or(process_determinism.load(std::memory_order_relaxed));
  }
  if (!ready()) [[unlikely]] {
    return Refusal();
  }
  Track& track =
      arguments.operation == Operation::kBarrier ? fabric_->barriers() : fabric_->collectives();
  const Algorithm algorithm = track.planner.Choose(shape.collective, bytes, rounding, determinism);
  const Route route = {
      &track.planner.PlanOf(shape.collective, algorithm, shape.rooted ? arguments.root : 0), rank_,
      algorithm};
  last_choice_ = {shape.collective, algorithm};
  if (settings_.entry_log) [[unlikely]] {
    Call call = {SignatureOf(arguments, algorithm)};
    call.signature.sequence = fabric_->ledger()->next_sequence();
    LogEntry(call, NameOf(shape.collective, algorithm));
  }
  return SubmitWork<CollectiveWork>(sink, bytes < queue_from_ && !baggage, track, arguments, route,
                                    baggage);
}

template <typename Sink>
absl::Status Communicator::Submit(const Transfer& transfer, Sink&& sink) {
  if (!ready()) return Refusal();
  if (settings_.entry_log) LogEntry(transfer.call, "");
  return SubmitWork<MessageWork>(sink, transfer.bytes < queue_from_,
                                 fabric_->MailboxOf(transfer.call.peer), transfer);
}

[[gnu::flatten]] absl::Status Communicator::Issue(const CollectiveArguments& arguments,
                                                  std::unique_ptr<Baggage>& baggage, Stream& stream,
                                                  Group* group) {
  const std::lock_guard lock(lock_);
  if (group != nullptr) [[unlikely]] {
    return Defer(arguments, baggage, stream, *group);
  }
  return Submit(arguments, baggage, ToStream<CollectiveArguments>{stream, arguments});
}

[[gnu::flatten]] absl::Status Communicator::Issue(const Transfer& transfer, Stream& stream,
                                                  Group* group) {
  const std::lock_guard lock(lock_);
  if (group != nullptr) return Defer(transfer, stream, *group);
  if (transfer.call.peer != rank_) return Submit(transfer, ToStream<Transfer>{stream, transfer});
  return Error(HCCL_E_NOT_SUPPORT, "rank ", rank_, " is its own peer; that works only within ",
               "HcclBatchSendRecv or a group, beside the matching call");
}

[[gnu::noinline]] absl::Status Communicator::Defer(const CollectiveArguments& arguments,
                                                   std::unique_ptr<Baggage>& baggage,
                                                   Stream& stream, Group& group) {
  if (!ready()) return Refusal();
  group.Add(&stream, &lock_,
            [self = shared_from_this(), arguments, &stream, buffers = Retain(arguments),
             kept = std::make_shared<std::unique_ptr<Baggage>>(
                 std::move(baggage))]() -> absl::StatusOr<std::unique_ptr<Task>> {
              ToGroup sink = {stream, buffers};
              HCCLX_RETURN_IF_ERROR(self->Submit(arguments, *kept, sink));
              return std::move(sink.task);
            });
  return absl::OkStatus();
}

[[gnu::noinline]] absl::Status Communicator::Defer(const Transfer& transfer, Stream& stream,
                                                   Group& group) {
  if (!ready()) return Refusal();
  if (transfer.call.peer == rank_) {
    group.AddOwnMessage(stream, this, transfer.call, transfer.data);
    return absl::OkStatus();
  }
  group.Add(&stream, &lock_,
            [self = shared_from_this(), transfer, &stream,
             buffers = Retain(transfer)]() -> absl::StatusOr<std::unique_ptr<Task>> {
              ToGroup sink = {stream, buffers};
              HCCLX_RETURN_IF_ERROR(self->Submit(transfer, sink));
              return std::move(sink.task);
            });
  return absl::OkStatus();
}

void Communicator::Skip(Operation operation, Group* group) {
  if (group != nullptr) {
    return group->Add(nullptr, &lock_, [self = shared_from_this(), operation] {
      self->TakeNumber(operation);
      return std::unique_ptr<Task>();
    });
  }
  const std::lock_guard lock(lock_);
  TakeNumber(operation);
}

void Communicator::TakeNumber(Operation operation) {
  if (!ready()) return;
  Ledger& ledger = *fabric_->ledger();
  Call call = {{.operation = static_cast<uint8_t>(operation)}};
  ledger.Number(call.signature, call.label);
  ledger.Issued(call);
}

absl::StatusOr<int32_t> Communicator::Probe(uint32_t tag) {
  const std::lock_guard lock(lock_);
  if (!ready()) return Refusal();
  // Starting after the last find keeps one busy sender from starving the rest.
  for (uint32_t tried = 0; tried < size_; ++tried) {
    const uint32_t peer = next_probed_++ % size_;
    if (peer != rank_ && fabric_->MailboxOf(peer).Probe(tag)) return peer;
  }
  HCCLX_RETURN_IF_ERROR(fabric_->ledger()->error());
  return -1;
}

const char* Communicator::last_algorithm() const {
  const std::lock_guard lock(lock_);
  return last_choice_ ? NameOf(last_choice_->first, last_choice_->second) : "none";
}

absl::StatusOr<std::shared_ptr<Ledger>> Communicator::ledger() {
  const std::lock_guard lock(lock_);
  if (!fabric_) return Destroyed();
  return fabric_->ledger();
}

absl::StatusOr<uint64_t> Communicator::PayloadSentOver(absl::string_view transport) {
  const std::lock_guard lock(lock_);
  if (!fabric_) return Destroyed();
  return fabric_->PayloadSentOver(transport);
}

absl::StatusOr<std::vector<uint32_t>> Communicator::Servers() {
  const std::lock_guard lock(lock_);
  if (!fabric_) return Destroyed();
  const Topology& topology = fabric_->collectives().planner.topology();
  std::vector<uint32_t> servers(size_);
  for (uint32_t rank = 0; rank < size_; ++rank) servers[rank] = topology.server_of(rank);
  return servers;
}

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Split(std::span<const uint32_t> ranks,
                                                                  uint64_t id,
                                                                  const Options& options) {
  if (is_split_) {
    return Error(HCCL_E_PARA, Quoted(name_), " is itself a sub-communicator; split its parent");
  }
  HCCLX_ASSIGN_OR_RETURN(const std::shared_ptr<Ledger> parent, ledger());
  Membership membership = {.name = options.name};
  std::set<uint32_t> seen;
  for (const uint32_t rank : ranks) {
    if (rank >= size_ || !seen.insert(rank).second) {
      return Error(HCCL_E_PARA, "rankIds has rank ", rank, rank < size_ ? " twice" : "",
                   "; it must list different ranks below ", size_);
    }
    if (rank == rank_) membership.rank = membership.job_ranks.size();
    membership.job_ranks.push_back(parent->membership().job_ranks[rank]);
  }
  // Counting keeps the links of a sub-communicator apart from those of its earlier namesakes.
  const uint64_t key = Mix(Mix(parent->membership().id, id), ranks);
  {
    const std::lock_guard lock(lock_);
    membership.id = Mix(key, splits_[key]++);
  }
  HCCLX_ASSIGN_OR_RETURN(auto child,
                         Create(parent->node(), std::move(membership), options.settings, binding_));
  child->is_split_ = true;
  return child;
}

absl::StatusOr<std::shared_ptr<Communicator>> Communicator::Shrink(Duration timeout) {
  HCCLX_ASSIGN_OR_RETURN(const std::shared_ptr<Ledger> old, ledger());
  HCCLX_ASSIGN_OR_RETURN(Membership survivors, old->Shrink(timeout));
  HCCLX_ASSIGN_OR_RETURN(auto shrunk,
                         Create(old->node(), std::move(survivors), settings_, binding_));
  HCCLX_RETURN_IF_ERROR(shrunk->SetExecTimeout(exec_timeout_));
  return shrunk;
}

absl::Status Communicator::SetExecTimeout(Duration timeout) {
  HCCLX_ASSIGN_OR_RETURN(const std::shared_ptr<Ledger> current, ledger());
  exec_timeout_ = timeout;
  current->SetExecTimeout(timeout);
  return absl::OkStatus();
}

// A rank cannot know yet whether another has failed, so all start afresh in any case.
absl::Status Communicator::Resume() {
  HCCLX_ASSIGN_OR_RETURN(const std::shared_ptr<Ledger> old, ledger());
  Membership membership = old->membership();
  membership.id = Mix(membership.id, 0);
  HCCLX_ASSIGN_OR_RETURN(std::shared_ptr<Fabric> fabric,
                         OpenFabric(old->node(), std::move(membership), settings_, binding_));
  fabric->ledger()->SetExecTimeout(exec_timeout_);
  if (const std::lock_guard lock(lock_); !closing_) fabric_.swap(fabric);
  AwaitCalls(fabric, kDrainPatience);
  Retire(fabric);
  suspended_ = false;
  return absl::OkStatus();
}

absl::Status Communicator::Close() {
  std::unique_lock lock(lock_);
  closing_ = true;
  lock.unlock();
  std::shared_ptr<Ledger> ledger = fabric_->ledger();
  const bool failure_is_known = ledger->failed_here();
  ledger->BeginClosing();
  AwaitCalls(fabric_, kDrainPatience);
  fabric_->DropUnmatchedReceives();
  // A running call times out by itself first, with a better diagnosis.
  const Duration timeout = exec_timeout_;
  AwaitCalls(fabric_, timeout == kForever ? kForever : timeout + kDrainPatience);

  lock.lock();
  std::shared_ptr<Fabric> fabric = std::move(fabric_);
  lock.unlock();
  Retire(fabric);
  absl::Status status;
  if (!failure_is_known)
    status = ledger->failed_here() ? ledger->error() : ledger->CompareLastCalls();
  ledger.reset();
  fabric.reset();
  if (binding_.gpu() != nullptr) CollectGpuMemory(kPeersCloseWithin);
  return status;
}

}  // namespace hcclx
