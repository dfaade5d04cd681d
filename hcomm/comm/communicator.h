// One rank of a communicator: what an HcclComm names.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/handle_table.h"
#include "hcomm/comm/buffers.h"
#include "hcomm/comm/fabric.h"
#include "hcomm/comm/group.h"
#include "hcomm/comm/options.h"
#include "hcomm/context/binding.h"

namespace hcclx {

// Any thread may call any of these.
class Communicator : public std::enable_shared_from_this<Communicator> {
 public:
  static absl::StatusOr<std::shared_ptr<Communicator>> Create(std::shared_ptr<Node> node,
                                                              Membership membership,
                                                              Settings settings, Binding binding);

  Communicator(std::shared_ptr<Fabric> fabric, Settings settings, Binding binding);

  uint32_t rank() const { return rank_; }
  uint32_t size() const { return size_; }
  uint32_t job_rank() const { return job_rank_; }
  const std::string& name() const { return name_; }
  const Settings& settings() const { return settings_; }
  const Binding& binding() const { return binding_; }
  bool suspended() const { return suspended_; }
  const char* last_algorithm() const;

  absl::Status SetExecTimeout(Duration timeout);

  // These two add the call to `group` if there is one, and otherwise queue it.
  absl::Status Issue(const CollectiveArguments& arguments, std::unique_ptr<Baggage>& baggage,
                     Stream& stream, Group* group);
  absl::Status Issue(const Transfer& transfer, Stream& stream, Group* group);

  // A collective of no elements. It takes a sequence number, so that a rank that passed zero where
  // the others did not is found out.
  void Skip(Operation operation, Group* group);

  // A rank whose message with this tag waits, or -1.
  absl::StatusOr<int32_t> Probe(uint32_t tag);

  absl::StatusOr<std::shared_ptr<Ledger>> ledger();
  absl::StatusOr<uint64_t> PayloadSentOver(absl::string_view transport);
  absl::StatusOr<std::vector<uint32_t>> Servers();

  // Talks to nobody. `ranks` are this communicator's, and include this rank.
  absl::StatusOr<std::shared_ptr<Communicator>> Split(std::span<const uint32_t> ranks, uint64_t id,
                                                      const Options& options);
  absl::StatusOr<std::shared_ptr<Communicator>> Shrink(Duration timeout);

  void Suspend() { suspended_ = true; }
  // Every rank calls it, and gets new links. That revives a communicator that has failed.
  absl::Status Resume();

  // True for the first caller alone.
  bool ClaimDestruction() { return !claimed_.exchange(true); }
  // Lets queued calls finish, and frees everything. Fails if it had to drop a call other than an
  // unmatched receive, or if it finds that the ranks' calls have differed.
  absl::Status Close();

 private:
  absl::Status Destroyed() const;
  absl::Status Refusal() const;
  bool ready() const { return !closing_ && !suspended_ && !fabric_->ledger()->failed_here(); }

  // These need the lock. They hand the call's task to `sink`.
  template <typename Sink>
  absl::Status Submit(const CollectiveArguments& arguments, std::unique_ptr<Baggage>& baggage,
                      Sink&& sink);
  template <typename Sink>
  absl::Status Submit(const Transfer& transfer, Sink&& sink);
  template <typename Work, typename Sink, typename... Args>
  absl::Status SubmitWork(Sink& sink, bool small, Args&&... args);
  absl::Status Defer(const CollectiveArguments& arguments, std::unique_ptr<Baggage>& baggage,
                     Stream& stream, Group& group);
  absl::Status Defer(const Transfer& transfer, Stream& stream, Group& group);
  void TakeNumber(Operation operation);
  void LogEntry(const Call& call, absl::string_view algorithm) const;

  const uint32_t rank_;
  const uint32_t size_;
  const uint32_t job_rank_;
  const std::string name_;
  const Settings settings_;
  const Binding binding_;
  const uint64_t queue_from_;  // Smaller calls start on the caller's thread.
  bool is_split_ = false;
  std::atomic<bool> claimed_{false};
  std::atomic<bool> suspended_{false};
  std::atomic<Duration> exec_timeout_;

  // Held from a call's taking its turn until it has joined its stream, so the two orders agree.
  mutable SpinLock lock_;
  bool closing_ = false;
  std::shared_ptr<Fabric> fabric_;  // Null once closed.
  std::optional<std::pair<Collective, Algorithm>> last_choice_;
  std::map<uint64_t, uint64_t> splits_;  // How often each has been made.
  uint32_t next_probed_ = 0;
};

using Communicators = HandleTable<Communicator>;

}  // namespace hcclx
