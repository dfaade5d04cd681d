// Turns a communicator's calls into tasks, on a stream or in a batch.
#include "base/log.h"
#include "base/text.h"
#include "hcomm/comm/communicator.h"
#include "hcomm/comm/tasks.h"
#include "hcomm/trace/traced_task.h"

namespace hcclx::comm {
namespace {

BufferRefs Retain(const CollectiveArguments& call) {
  return {device::RetainBuffer(call.send, call.send_bytes),
          device::RetainBuffer(call.receive, call.receive_bytes)};
}

BufferRefs Retain(const Transfer& transfer) {
  return {device::RetainBuffer(transfer.data, transfer.bytes)};
}

// The two places where a new task can go.
template <typename Arguments>
struct ToStream {
  template <typename T, typename... Args>
  [[gnu::always_inline]] absl::Status Add(const std::shared_ptr<CommResources>& resources,
                                          bool try_inline, Args&&... args) {
    const auto on_queued = [&](T& task) { task.OnQueued(resources, stream, Retain(arguments)); };
    return stream.RunOrEnqueue<T>(try_inline, on_queued, resources->health(),
                                  std::forward<Args>(args)...);
  }

  Stream& stream;
  const Arguments& arguments;
};

struct ToBatch {
  template <typename T, typename... Args>
  absl::Status Add(const std::shared_ptr<CommResources>& resources, bool /*small*/,
                   Args&&... args) {
    auto made = std::make_unique<T>(resources->health(), std::forward<Args>(args)...);
    made->OnQueued(resources, stream, buffers);
    task = std::move(made);
    return absl::OkStatus();
  }

  Stream& stream;
  const BufferRefs& buffers;
  std::unique_ptr<Task> task;
};

template <typename Work, typename Sink, typename... Args>
[[gnu::noinline]] absl::Status AddTraced(Sink& sink, Args&&... args) {
  return sink.template Add<trace::TracedTask<CallTask<Work>>>(std::forward<Args>(args)...);
}

}  // namespace

template <typename Work, typename Sink, typename... Args>
[[gnu::always_inline]] inline absl::Status Communicator::SubmitWork(Sink& sink, bool try_inline,
                                                                    Args&&... args) {
  if (trace::Tracing()) [[unlikely]] {
    return AddTraced<Work>(sink, resources_, try_inline, context_->device,
                           std::forward<Args>(args)...);
  }
  return sink.template Add<CallTask<Work>>(resources_, try_inline, std::forward<Args>(args)...);
}

[[gnu::cold, gnu::noinline]] void Communicator::LogEntry(const Call& call,
                                                         absl::string_view algorithm) const {
  Log(LogLevel::kAlways, "rank ", rank_, " of ", Quoted(name_), " calls ", Describe(call),
      algorithm.empty() ? "" : " by ", algorithm);
}

template <typename Sink>
absl::Status Communicator::Submit(const CollectiveArguments& arguments,
                                  std::unique_ptr<CallBuffers>& call_buffers, Sink&& sink) {
  const OperationTraits& traits = TraitsOf(arguments.operation);
  const bool per_rank = traits.Has(kInputBlocks | kOutputBlocks) && !traits.Has(kUneven);
  const uint64_t bytes = arguments.count * SizeOf(arguments.type) * (per_rank ? size_ : 1);
  Rounding rounding = Rounding::kNone;
  config::Determinism determinism = config::Determinism::kOff;
  if (arguments.kernel != nullptr) {
    if (IsFloat(arguments.type))
      rounding = IsHalfPrecision(arguments.type) ? Rounding::kHalf : Rounding::kFloat;
    determinism = config_.EffectiveDeterminism();
  }
  if (!ready()) [[unlikely]] {
    return RejectionStatus();
  }
  CollectiveQueue& queue = arguments.operation == Operation::kBarrier ? resources_->barriers()
                                                                      : resources_->collectives();
  const Algorithm algorithm = queue.planner.Choose(traits.collective, bytes, rounding, determinism);
  const SelectedPlan selected = {
      &queue.planner.PlanOf(traits.collective, algorithm, traits.Has(kRooted) ? arguments.root : 0),
      rank_, algorithm};
  last_choice_ = {traits.collective, algorithm};
  if (config_.entry_log) [[unlikely]] {
    Call call = {SignatureOf(arguments, algorithm)};
    call.signature.sequence = resources_->health().history.next_sequence();
    LogEntry(call, NameOf(traits.collective, algorithm));
  }
  return SubmitWork<CollectiveWork>(sink, bytes < caller_runs_below_ && !call_buffers, queue,
                                    arguments, selected, call_buffers);
}

template <typename Sink>
absl::Status Communicator::Submit(const Transfer& transfer, Sink&& sink) {
  if (!ready()) return RejectionStatus();
  if (config_.entry_log) LogEntry(transfer.call, "");
  return SubmitWork<P2pWork>(sink, transfer.bytes < caller_runs_below_,
                             resources_->P2pQueueOf(transfer.call.peer), transfer);
}

template <typename Arguments, typename... Owned>
[[gnu::noinline]] absl::Status Communicator::Defer(CallBatch& batch, Stream& stream,
                                                   const Arguments& arguments,
                                                   const std::shared_ptr<Owned>&... owned) {
  if (!ready()) return RejectionStatus();
  batch.Add(&stream, &lock_,
            [self = shared_from_this(), arguments, owned..., &stream,
             buffers = Retain(arguments)]() -> absl::StatusOr<std::unique_ptr<Task>> {
              ToBatch sink = {stream, buffers};
              HCCLX_RETURN_IF_ERROR(self->Submit(arguments, *owned..., sink));
              return std::move(sink.task);
            });
  return absl::OkStatus();
}

[[gnu::flatten]] absl::Status Communicator::Issue(const CollectiveArguments& arguments,
                                                  std::unique_ptr<CallBuffers>& call_buffers,
                                                  Stream& stream, CallBatch* batch) {
  const std::lock_guard lock(lock_);
  if (batch != nullptr) [[unlikely]] {
    return Defer(*batch, stream, arguments,
                 std::make_shared<std::unique_ptr<CallBuffers>>(std::move(call_buffers)));
  }
  return Submit(arguments, call_buffers, ToStream<CollectiveArguments>{stream, arguments});
}

[[gnu::flatten]] absl::Status Communicator::Issue(const Transfer& transfer, Stream& stream,
                                                  CallBatch* batch) {
  const std::lock_guard lock(lock_);
  if (transfer.call.peer != rank_) {
    if (batch != nullptr) return Defer(*batch, stream, transfer);
    return Submit(transfer, ToStream<Transfer>{stream, transfer});
  }
  if (batch == nullptr) {
    return Error(HCCL_E_NOT_SUPPORT, "rank ", rank_,
                 " is its own peer; that works only within HcclBatchSendRecv or a group, beside "
                 "the matching call");
  }
  if (!ready()) return RejectionStatus();
  batch->AddSelfTransfer(stream, this, transfer.call, transfer.data);
  return absl::OkStatus();
}

void Communicator::Skip(Operation operation, CallBatch* batch) {
  if (batch != nullptr) {
    return batch->Add(nullptr, &lock_, [self = shared_from_this(), operation] {
      self->RecordEmptyCollective(operation);
      return std::unique_ptr<Task>();
    });
  }
  const std::lock_guard lock(lock_);
  RecordEmptyCollective(operation);
}

void Communicator::RecordEmptyCollective(Operation operation) {
  if (!ready()) return;
  CommHealth& health = resources_->health();
  Call call = {{.operation = static_cast<uint8_t>(operation)}};
  health.history.Number(call.signature, call.label);
  health.history.Add(call);
}

}  // namespace hcclx::comm
