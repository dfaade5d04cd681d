// The stream tasks that operator calls become.
#pragma once

#include <memory>
#include <utility>

#include "hcomm/comm/buffers.h"
#include "hcomm/comm/fabric.h"
#include "transport/device/allocations.h"

namespace hcclx {

// A call's input and output.
using BufferRefs = std::array<BufferRef, 2>;

class CollectiveWork {
 public:
  // Takes the call's turn and sequence number.
  CollectiveWork(Ledger& ledger, Track& track, const CollectiveArguments& arguments,
                 const Route& route, std::unique_ptr<Baggage>& baggage)
      : track_(track),
        job_(LayOut(arguments, route, baggage)),
        ticket_(track.tickets++),
        baggage_(std::move(baggage)),
        label_(arguments.label) {
    ledger.Number(job_.signature, label_);
    ledger.Issued(call());
  }

  Call call() const { return {.signature = job_.signature, .label = label_}; }

  bool IsNext() const { return true; }

  Progress Run(absl::Status& /*error*/) {
    if (!started_) {
      if (track_.turn.load(std::memory_order_acquire) != ticket_) return Progress::kBlocked;
      if (baggage_ && !baggage_->CopyInput(track_.executor.gpu())) return Progress::kBlocked;
      if (!track_.executor.Start(job_)) return Progress::kBlocked;
      started_ = true;
    }
    return track_.executor.Run();
  }

  const Obstacle& obstacle() const {
    static constexpr Obstacle kQueued;
    return started_ ? track_.executor.obstacle() : kQueued;
  }

  void Keep() {}
  void Finish() { track_.turn.store(ticket_ + 1, std::memory_order_release); }

  // The turn is never passed on, so no later call touches the links.
  void Abandon() {
    if (started_) track_.executor.Abandon();
  }

 private:
  Track& track_;
  Job job_;
  const uint64_t ticket_;
  const std::unique_ptr<Baggage> baggage_;
  const uint32_t label_;
  bool started_ = false;
};

class MessageWork {
 public:
  MessageWork(Ledger& ledger, Mailbox& mailbox, const Transfer& transfer)
      : mailbox_(mailbox), transfer_(transfer) {
    mailbox.Ready(transfer_);
    ledger.Issued(call());
  }

  const Call& call() const { return transfer_.call; }
  bool IsNext() const { return mailbox_.IsNext(transfer_); }
  Progress Run(absl::Status& error) { return mailbox_.Advance(transfer_, error); }
  const Obstacle& obstacle() const { return transfer_.obstacle; }
  void Keep() { mailbox_.Admit(transfer_); }
  void Finish() {}
  void Abandon() { mailbox_.Abandon(); }

 private:
  Mailbox& mailbox_;
  Transit transfer_;
};

// Runs either kind of work under the eye of the ledger.
template <typename Work>
class CallTask final : public CommTask {
 public:
  template <typename... Args>
  explicit CallTask(Ledger& ledger, Args&&... args)
      : ledger_(ledger), work_(ledger, std::forward<Args>(args)...) {}

  // Needed once the task outlives the operator call.
  void Keep(const std::shared_ptr<Fabric>& fabric, Stream& stream, BufferRefs buffers) {
    fabric_ = fabric;
    stream_ = &stream;
    buffers_ = std::move(buffers);
    work_.Keep();
  }

  // Peers wait for a call that was dropped, so they must hear of it.
  ~CallTask() override {
    if (!ended_) Dropped();
  }

  Progress Poll(absl::Status& error) override {
    if (ledger_.troubled()) [[unlikely]] {
      const absl::StatusOr<bool> may_run = ledger_.MayRun(work_.call());
      error = may_run.status();
      if (!error.ok()) return GiveUp();
      if (!*may_run) return Progress::kBlocked;
    }
    const Progress progress = work_.Run(error);
    if (progress == Progress::kDone) {
      ended_ = true;
      vigil_.Advanced();
      ledger_.Completed(work_.call());
      work_.Finish();
    } else if (progress == Progress::kAdvanced) {
      vigil_.Advanced();
    } else if (absl::Status verdict =
                   vigil_.Blocked(ledger_, work_.call(), work_.obstacle(), stream_);
               !verdict.ok()) [[unlikely]] {
      error = std::move(verdict);
      return GiveUp();
    }
    return progress;
  }

  std::optional<QueuedCall> AsQueued() const override {
    if (!work_.IsNext()) return std::nullopt;
    return QueuedCall{ledger_.membership().id, ledger_.membership().rank, work_.call()};
  }

  Call call() const { return work_.call(); }
  const Obstacle& obstacle() const { return work_.obstacle(); }

 private:
  [[gnu::cold, gnu::noinline]] void Dropped() {
    const absl::Status cause = stream_ == nullptr ? absl::OkStatus() : stream_->PeekError();
    ledger_.Fail(Error(HCCL_E_RUNTIME, Describe(work_.call()),
                       " was dropped, because its stream failed or was destroyed",
                       cause.ok() ? "" : ": ", cause.message()));
    GiveUp();
  }

  [[gnu::cold, gnu::noinline]] Progress GiveUp() {
    ended_ = true;
    work_.Abandon();
    vigil_.Advanced();
    return Progress::kDone;
  }

  Ledger& ledger_;
  std::shared_ptr<Fabric> fabric_;
  Stream* stream_ = nullptr;
  BufferRefs buffers_;
  Vigil vigil_;
  Work work_;
  bool ended_ = false;
};

}  // namespace hcclx
