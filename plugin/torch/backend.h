// The c10d backend.
#pragma once

#include <ATen/record_function.h>
#include <torch/version.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <variant>

#include "plugin/torch/coalesced_work.h"
#include "plugin/torch/collectives.h"
#include "plugin/torch/direct_call.h"
#include "plugin/torch/error_type.h"
#include "plugin/torch/messages.h"
#include "plugin/torch/rendezvous.h"
#include "plugin/torch/work.h"
#include "plugin/torch/zero_copy.h"

namespace hcclx::pytorch {

class Backend final : public WithAbortHooks<c10d::Backend> {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using OpType = c10d::OpType;

  struct Settings {
    std::string name;
    c10::intrusive_ptr<c10d::Store> store;
    bool overlap;  // If not, every collective ends before its call returns.
  };

  Backend(Settings settings, std::shared_ptr<GroupState> group)
      : WithAbortHooks(group->rank(), group->size()),
        settings_(std::move(settings)),
        options_(c10::make_intrusive<Options>(settings_.name, group->timeout())),
        group_(std::move(group)) {
    init();
  }

  ~Backend() override {
    const WithoutGil unlocked;
    group()->CloseOrWarn(/*failing=*/false, IgnoreInterrupts);
  }

  const std::string getBackendName() const override { return settings_.name; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return group()->collectives_issued(); }

  c10d::ErrorType getError() override { return ErrorTypeOf(group()->AsyncError()); }

  Milliseconds timeout() const { return group()->timeout(); }
  bool overlaps() const { return settings_.overlap; }

  void abort() override { group()->Abort(); }

  void shutdown() override {
    const bool failing = ProgramIsFailing();
    const WithoutGil unlocked;
    if (const std::exception_ptr error = group()->Close(failing, CheckSignals)) {
      std::rethrow_exception(error);
    }
  }

  // Operations need no batch to run side by side, so a block only collects them. supportsCoalescing
  // stays false: batch_isend_irecv then returns a work for each message, as it does with Gloo.
  void startCoalescing() override { block_.Start(); }
  WorkPtr endCoalescing() override { return block_.End(rank_); }

  // DDP takes its buckets from here if DDP_DISABLE_COMM_MEM is 0.
  bool supportsTensorAlloc(c10::DeviceIndex /*index*/) override { return true; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    if (!options.device().is_cpu() || options.layout() != at::kStrided) {
      return at::empty({size}, options);
    }
    return AllocateZeroCopy(size, options.dtype().toScalarType());
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 9
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }

  void setTimeout(Milliseconds timeout) override {
    group()->SetTimeout(timeout);
    options_->timeout = timeout;
  }

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override {
    return Subgroup(store, options->group_name, ranks, options->timeout);
  }
#endif

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 10
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int /*flags*/,
                                           const c10::intrusive_ptr<Options>& options) override {
    if (survivors_) return c10::make_intrusive<Backend>(settings_, std::exchange(survivors_, {}));
    std::vector<int> ranks;
    for (int rank = 0; rank < size_; ++rank) {
      if (std::ranges::count(excluded, rank) == 0) ranks.push_back(rank);
    }
    return Subgroup(c10::make_intrusive<c10d::PrefixStore>("shrunk", settings_.store), "shrunk",
                    ranks, options ? options->timeout : group()->timeout());
  }
#endif

  // Aborts the group, and returns the grown one if there is one. Otherwise it returns the ranks
  // that are lost, and the next shrink yields the others. If none is lost, this backend works
  // again.
  std::variant<std::shared_ptr<GroupState>, std::vector<int64_t>> Recover(
      const std::optional<Growth>& growth, Milliseconds timeout) {
    const WithoutGil unlocked;
    std::shared_ptr<GroupState> survivors = group()->Replace(growth, timeout, CheckSignals);
    if (survivors->size() > size_) return survivors;
    std::vector<int64_t> lost = group()->RanksMissingIn(*survivors);
    if (lost.empty()) {
      ReplaceGroup(survivors)->CloseOrWarn(/*failing=*/true, CheckSignals);
      self_messages_->Clear();
    } else {
      survivors_ = std::move(survivors);
    }
    return lost;
  }

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return Collective(
        {OpType::BROADCAST, "broadcast", tensors}, tensors, options,
        [&](OpBuilder& builder) { Broadcast(builder, Single(tensors), Root(options)); });
  }

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    const bool sparse = Single(tensors).is_sparse();
    return Collective({OpType::ALLREDUCE, sparse ? "sparse_all_reduce" : "all_reduce", tensors},
                      tensors, options, [&](OpBuilder& builder) {
                        (sparse ? AllReduceSparse : AllReduce)(builder, tensors[0],
                                                               options.reduceOp);
                      });
  }

  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }

  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override {
    return Collective({OpType::COALESCED, "all_reduce", tensors}, tensors, options,
                      [&](OpBuilder& builder) {
                        for (const at::Tensor& tensor : tensors) {
                          AllReduce(builder, tensor, options.reduceOp);
                        }
                      });
  }

  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return Collective({OpType::REDUCE, "reduce", tensors}, tensors, options,
                      [&](OpBuilder& builder) {
                        Reduce(builder, Single(tensors), options.reduceOp, Root(options));
                      });
  }

  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override {
    return Collective({OpType::ALLGATHER, "all_gather", inputs}, Single(outputs), options,
                      [&](OpBuilder& builder) { AllGather(builder, outputs[0], Single(inputs)); });
  }

  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    return Collective({OpType::_ALLGATHER_BASE, "all_gather", input}, output, options,
                      [&](OpBuilder& builder) { AllGather(builder, output, input); });
  }

  // outputs[rank][i] receives that rank's inputs[i].
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override {
    Tensors all;
    for (const Tensors& list : outputs) {
      CheckPaired(list, inputs);
      all.insert(all.end(), list.begin(), list.end());
    }
    return Collective({OpType::ALLGATHER_COALESCED, "all_gather", inputs}, all, options,
                      [&](OpBuilder& builder) {
                        for (size_t i = 0; i < inputs.size(); ++i) {
                          Tensors column;
                          for (const Tensors& list : outputs) column.push_back(list[i]);
                          AllGather(builder, column, inputs[i]);
                        }
                      });
  }

  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override {
    CheckPaired(outputs, inputs);
    return Collective({OpType::COALESCED, "all_gather", inputs}, outputs, options,
                      [&](OpBuilder& builder) {
                        for (size_t i = 0; i < inputs.size(); ++i) {
                          AllGather(builder, outputs[i], inputs[i]);
                        }
                      });
  }

  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override {
    const Tensors list = outputs.empty() ? Tensors() : Single(outputs);
    return Collective({OpType::GATHER, "gather", inputs}, list, options, [&](OpBuilder& builder) {
      Gather(builder, list, Single(inputs), Root(options));
    });
  }

#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16
  WorkPtr gather_single(at::Tensor& output, at::Tensor& input,
                        const c10d::GatherOptions& options) override {
    return Collective({OpType::GATHER, "gather", input}, output, options,
                      [&](OpBuilder& builder) { Gather(builder, output, input, Root(options)); });
  }
#endif

  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override {
    const Tensors list = inputs.empty() ? Tensors() : Single(inputs);
    return Collective(
        {OpType::SCATTER, "scatter", list}, outputs, options,
        [&](OpBuilder& builder) { Scatter(builder, Single(outputs), list, Root(options)); });
  }

  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override {
    return Collective({OpType::REDUCE_SCATTER, "reduce_scatter", Single(inputs)}, outputs, options,
                      [&](OpBuilder& builder) {
                        ReduceScatter(builder, Single(outputs), inputs[0], options.reduceOp);
                      });
  }

  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    return Collective(
        {OpType::_REDUCE_SCATTER_BASE, "reduce_scatter", input}, output, options,
        [&](OpBuilder& builder) { ReduceScatter(builder, output, input, options.reduceOp); });
  }

  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override {
    CheckPaired(outputs, inputs);
    return Collective({OpType::COALESCED, "reduce_scatter", inputs}, outputs, options,
                      [&](OpBuilder& builder) {
                        for (size_t i = 0; i < inputs.size(); ++i) {
                          ReduceScatter(builder, outputs[i], inputs[i], options.reduceOp);
                        }
                      });
  }

  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& output_splits,
                        std::vector<int64_t>& input_splits,
                        const c10d::AllToAllOptions& options) override {
    return Collective(
        {OpType::ALLTOALL_BASE, "all_to_all", input}, output, options,
        [&](OpBuilder& builder) { AllToAll(builder, output, input, output_splits, input_splits); });
  }

  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override {
    return Collective({OpType::ALLTOALL, "all_to_all", inputs}, outputs, options,
                      [&](OpBuilder& builder) { AllToAll(builder, outputs, inputs); });
  }

  WorkPtr barrier(const c10d::BarrierOptions& options) override {
    return Collective({OpType::BARRIER, "barrier"}, {}, options,
                      [](OpBuilder& builder) { builder.Call({}, api.HcclBarrier); });
  }

  // Every rank that arrives learns of all that do not, so `wait_all_ranks` changes nothing.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool /*wait_all_ranks*/) override {
    const WithoutGil unlocked;
    group()->HostBarrier(std::max(options.timeout, c10d::kUnsetTimeout), CheckSignals);
  }

  WorkPtr send(Tensors& tensors, int peer, int tag) override {
    CheckRank(peer, size_);
    OpBuilder builder(rank_, size_, DeviceOf(tensors, {}));
    const BelowAutograd guard;
    Send(builder, Single(tensors), peer, tag, self_messages_);
    return Launch(group(), {OpType::SEND, "send", tensors}, builder,
                  {.result = MakeResult(tensors), .key = MessageKey{true, peer, tag}});
  }

  WorkPtr recv(Tensors& tensors, int peer, int tag) override {
    CheckRank(peer, size_);
    return LaunchReceive({OpType::RECV, "recv", tensors}, peer, tag);
  }

  WorkPtr recvAnysource(Tensors& tensors, int tag) override {
    return LaunchReceive({OpType::RECVANYSOURCE, "recvAnySource", tensors}, MessageKey::kAnyPeer,
                         tag);
  }

 private:
  // What the profiler shows.
  struct OpInfo {
    OpType type;
    const char* title;
    at::TensorList inputs = {};
  };

  struct LaunchOptions {
    std::shared_ptr<Work::Result> result = std::make_shared<Work::Result>();
    std::optional<MessageKey> key;
    Milliseconds timeout = c10d::kUnsetTimeout;
    DirectCall* direct = nullptr;
    bool blocking = false;
  };

  static std::shared_ptr<Work::Result> MakeResult(at::TensorList outputs) {
    return std::make_shared<Work::Result>(Work::Result{outputs.vec()});
  }

  int Root(const auto& options) const { return CheckRank(options.rootRank, size_); }

  std::shared_ptr<GroupState> group() const {
    const std::lock_guard lock(group_mutex_);
    return group_;
  }

  // Returns the old one.
  std::shared_ptr<GroupState> ReplaceGroup(std::shared_ptr<GroupState> group) {
    const std::lock_guard lock(group_mutex_);
    return std::exchange(group_, std::move(group));
  }

  c10::intrusive_ptr<c10d::Backend> Subgroup(const c10::intrusive_ptr<c10d::Store>& store,
                                             const std::string& group_name,
                                             const std::vector<int>& ranks, Milliseconds timeout) {
    const auto own = std::ranges::find(ranks, rank_);
    if (own == ranks.end()) return nullptr;
    const WithoutGil unlocked;
    return c10::make_intrusive<Backend>(
        Settings{settings_.name, store, settings_.overlap},
        Rendezvous(*store, group_name, own - ranks.begin(), std::ssize(ranks), timeout));
  }

  WorkPtr Collective(const OpInfo& info, at::TensorList outputs, const auto& options,
                     auto describe) {
    OpBuilder builder(rank_, size_, DeviceOf(info.inputs, outputs));
    bool async = true;  // PyTorch 2.7 tells only some collectives.
    if constexpr (requires { options.asyncOp; }) async = options.asyncOp;
    const std::shared_ptr<GroupState> state = group();
    DirectCall direct(*state);
    // A coalesced form makes several calls, and the manager and the profiler need a work.
    if (!async && options.timeout <= Milliseconds::zero() && builder.device().is_cpu() &&
        info.type != OpType::COALESCED && info.type != OpType::ALLGATHER_COALESCED &&
        !block_.open() && !at::hasCallbacks()) {
      builder.TryDirectly(direct);
    }
    try {
      const BelowAutograd guard;
      describe(builder);
    } catch (const std::exception&) {
      abort_hooks_->RunFor(std::current_exception());
      throw;
    }
    if (direct.state() == DirectCall::State::kEnded) return FinishedWork::Get();
    return Launch(state, info, builder,
                  {.result = MakeResult(outputs),
                   .timeout = options.timeout,
                   .direct = direct.state() == DirectCall::State::kOnStream ? &direct : nullptr,
                   .blocking = !async || !settings_.overlap});
  }

  WorkPtr LaunchReceive(const OpInfo& info, int peer, int tag) {
    const std::shared_ptr<Work::Result> result = MakeResult(info.inputs);
    result->source_rank = peer;
    OpBuilder builder(rank_, size_, DeviceOf(info.inputs, {}));
    const BelowAutograd guard;
    Receive(builder, Single(result->tensors), {result, &result->source_rank}, tag,
            group()->timeout(), self_messages_);
    return Launch(group(), info, builder, {.result = result, .key = MessageKey{false, peer, tag}});
  }

  WorkPtr Launch(const std::shared_ptr<GroupState>& group, const OpInfo& info, OpBuilder& builder,
                 LaunchOptions options) {
    const auto operation = std::make_shared<Operation>();
    operation->steps = builder.TakeSteps(group->timeout());
    for (const at::Tensor& tensor : options.result->tensors) {
      if (tensor.defined() && tensor.is_cuda()) options.result->gpus = {tensor.device()};
    }
    if (options.timeout > Milliseconds::zero()) {
      group->SetOperationTimeout(*operation, options.timeout);
    }
    operation->key = options.key;
    operation->large = options.key && info.inputs[0].nbytes() > kLargestSmallMessage;
    const bool profiled = at::hasCallbacks();
    const auto work = c10::make_intrusive<Work>(
        rank_, info.type, profiled ? (settings_.name + ":" + info.title).c_str() : nullptr,
        profiled ? std::optional(info.inputs.vec()) : std::nullopt, operation,
        std::move(options.result), abort_hooks_);
    const std::shared_ptr<OpQueue> queue =
        options.direct ? options.direct->HandOver(operation) : group->Push(operation);
    work->SetQueue(queue, group->collectives_issued());
    if (options.blocking) {
      work->wait(kNoTimeout);
    } else {
      queue->Start();
    }
    if (block_.open()) block_.Add(work);
    return work;
  }

  const Settings settings_;
  const c10::intrusive_ptr<Options> options_;
  mutable std::mutex group_mutex_;  // GCC 11 has no atomic shared_ptr.
  std::shared_ptr<GroupState> group_;
  std::shared_ptr<GroupState> survivors_;
  const std::shared_ptr<SelfMessages> self_messages_ = std::make_shared<SelfMessages>();
  CoalescingBlock block_;
};

}  // namespace hcclx::pytorch
