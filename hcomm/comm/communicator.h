// One rank of a communicator: what an HcclComm names.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/handle_table.h"
#include "hcomm/comm/call_batch.h"
#include "hcomm/comm/comm_resources.h"
#include "hcomm/config/comm_config.h"
#include "hcomm/context/context.h"

namespace hcclx::comm {

using config::CommConfig;
using context::Context;

// Any thread may call any of these.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  static absl::StatusOr<std::shared_ptr<Communicator>> Create(
      const std::shared_ptr<ControlService>& service, Membership membership, CommConfig config,
      std::shared_ptr<Context> context);

  Communicator(std::shared_ptr<CommResources> resources, CommConfig config,
               std::shared_ptr<Context> context);

  uint32_t rank() const { return rank_; }
  uint32_t size() const { return size_; }
  // In the communicator that a rendezvous made, and that this one was split or shrunk from.
  uint32_t origin_rank() const { return origin_rank_; }
  const std::string& name() const { return name_; }
  const CommConfig& config() const { return config_; }
  const std::shared_ptr<Context>& context() const { return context_; }
  bool suspended() const { return suspended_; }
  const char* last_algorithm() const;

  absl::Status SetExecTimeout(Duration timeout);

  // These add the call to `batch` if there is one, and otherwise run or queue it. Only the V forms
  // have `blocks`.
  absl::Status Issue(const CollectiveArguments& arguments, std::optional<UnevenBlocks> blocks,
                     Stream& stream, CallBatch* batch);
  absl::Status Issue(const Transfer& transfer, Stream& stream, CallBatch* batch);

  // Issues a collective whose shape has been issued before, and whose buffers pass the quick
  // checks. Otherwise returns false, and does nothing. It is in repeat.h.
  bool Repeat(const CollectiveArguments& arguments, Stream& stream);

  // A collective of no elements. It takes a sequence number, so that a rank that passed zero where
  // the others did not is found out.
  void Skip(Operation operation, CallBatch* batch);

  // A rank whose message with this tag waits, or -1.
  absl::StatusOr<int32_t> Probe(uint32_t tag);

  // The diagnosis, or ok. It may be known before any call of this rank has failed.
  absl::Status GetAsyncError(absl::Status& diagnosis);
  absl::Status Abort();
  absl::Status HostBarrier(int32_t timeout_ms);  // -1 is the execution timeout.
  absl::StatusOr<uint64_t> PayloadSentOver(absl::string_view transport);
  absl::StatusOr<std::vector<uint32_t>> Servers();

  // Talks to nobody. `ranks` are this communicator's, and include this rank.
  absl::StatusOr<std::shared_ptr<Communicator>> Split(std::span<const uint32_t> ranks, uint64_t id,
                                                      CommConfig config);

  // These replace the communicator by another. They are in communicator_recovery.cc.
  absl::StatusOr<std::shared_ptr<Communicator>> Shrink(Duration timeout);
  // Meets the new ranks. It must give up when its argument returns an error.
  using MeetNewRanks = std::function<absl::StatusOr<std::shared_ptr<Communicator>>(
      const std::function<absl::Status()>& check)>;
  absl::StatusOr<std::shared_ptr<Communicator>> Grow(const MeetNewRanks& meet, Duration timeout);
  // On the result of that meeting: ok once every old rank has chosen to go on in it.
  absl::Status ConfirmGrowth(Duration timeout);
  // Which rank of `other` this one's `rank` is, or -1.
  absl::StatusOr<int32_t> TranslateRank(uint32_t rank, Communicator& other);

  void Suspend() { suspended_ = true; }
  // Every rank calls it, and gets new links. That revives a communicator that has failed.
  absl::Status Resume();

  // True for the first caller alone.
  bool ClaimDestruction() { return !claimed_.exchange(true); }
  // Lets queued calls finish, and frees everything. Fails if it had to drop a call other than an
  // unmatched receive, or if it finds that the ranks' calls have differed.
  absl::Status Close();

 private:
  absl::StatusOr<CommControl> Control();
  absl::Status Destroyed() const;
  absl::Status CheckNotReplaced() const;
  absl::StatusOr<std::shared_ptr<Communicator>> ReplaceBy(const CommControl& old,
                                                          Membership survivors);
  absl::Status RejectionStatus() const;
  bool ready() const { return !closing_ && !suspended_ && !resources_->health().failed_here(); }

  CallShape ShapeOf(const CollectiveArguments& arguments) const {
    const bool reduces = TraitsOf(arguments.operation).Has(kReduces);
    return {arguments.count,
            arguments.type,
            arguments.op,
            arguments.root,
            reduces ? config_.EffectiveDeterminism() : config::Determinism::kOff,
            arguments.operation};
  }

  // These need the lock.
  void Enqueue(const CollectiveCall& call, Stream::Writer writer);
  void Enqueue(const Transfer& transfer, Stream::Writer& writer);
  bool MoveInline(const Transfer& transfer, const Stream& stream);
  absl::Status Defer(CollectiveArguments arguments, std::unique_ptr<CallStorage> storage,
                     Stream& stream, CallBatch& batch);
  absl::Status Defer(const Transfer& transfer, Stream& stream, CallBatch& batch);
  const PreparedCall& Prepare(const CollectiveArguments& arguments, CallStorage* storage);
  // These hand the call's task to `sink`.
  template <typename Sink>
  void Submit(CollectiveCall call, std::unique_ptr<CallStorage>& storage, Sink&& sink);
  template <typename Sink>
  void Submit(const Transfer& transfer, Sink&& sink);
  template <typename Work, typename Sink, typename... Args>
  void SubmitWork(Sink& sink, bool try_inline, Args&&... args);
  void RecordEmptyCollective(Operation operation);
  void LogEntry(const Call& call, absl::string_view algorithm) const;

  const uint32_t rank_;
  const uint32_t size_;
  uint32_t origin_rank_;
  const std::string name_;
  const CommConfig config_;
  const std::shared_ptr<Context> context_;
  const uint64_t caller_runs_below_;
  bool is_split_ = false;
  std::atomic<bool> claimed_{false};
  std::atomic<bool> suspended_{false};
  std::atomic<Duration> exec_timeout_;
  std::mutex barrier_mutex_;
  std::mutex replace_mutex_;
  const char* replaced_ = nullptr;  // How: "shrunk" or "grown".

  // Held from a call's taking its turn until it has joined its stream, so the two orders agree.
  mutable SpinLock lock_;
  bool closing_ = false;
  std::shared_ptr<CommResources> resources_;  // Null once closed.
  const char* last_algorithm_ = "none";
  std::map<uint64_t, uint64_t> splits_;  // How often each has been made.
  uint32_t next_probed_ = 0;
};

using Communicators = HandleTable<Communicator>;

}  // namespace hcclx::comm
