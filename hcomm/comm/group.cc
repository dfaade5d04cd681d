#include "hcomm/comm/group.h"

#include <algorithm>
#include <future>
#include <map>
#include <set>

#include "base/data_type.h"
#include "transport/device/gpu.h"

namespace hcclx {
namespace {

class ConcurrentTasks final : public Task {
 public:
  explicit ConcurrentTasks(std::vector<std::unique_ptr<Task>> tasks) : tasks_(std::move(tasks)) {}

  Progress Poll(absl::Status& error) override {
    bool advanced = false;
    for (std::unique_ptr<Task>& task : tasks_) {
      absl::Status failure;
      const Progress progress = task->Poll(failure);
      advanced = advanced || progress != Progress::kBlocked;
      first_failure_.Update(std::move(failure));
      if (progress == Progress::kDone) task.reset();
    }
    std::erase(tasks_, nullptr);
    if (!tasks_.empty()) return advanced ? Progress::kAdvanced : Progress::kBlocked;
    error = first_failure_;
    return Progress::kDone;
  }

  void Visit(const Visitor& visit) const override {
    for (const std::unique_ptr<Task>& task : tasks_) task->Visit(visit);
  }

 private:
  std::vector<std::unique_ptr<Task>> tasks_;
  absl::Status first_failure_;
};

class OwnCopy final : public Task {
 public:
  OwnCopy(Gpu* gpu, std::byte* to, const std::byte* from, size_t bytes,
          std::array<BufferRef, 2> buffers)
      : gpu_(gpu), to_(to), from_(from), bytes_(bytes), buffers_(std::move(buffers)) {}

  Progress Poll(absl::Status& error) override {
    error = CopyOn(gpu_, to_, from_, bytes_);
    return Progress::kDone;
  }

 private:
  Gpu* gpu_;
  std::byte* to_;
  const std::byte* from_;
  size_t bytes_;
  std::array<BufferRef, 2> buffers_;
};

}  // namespace

void Group::Start() {
  Nest& nest = PerThread<Nest>();
  if (nest.depth == 0) nest.group = std::make_unique<Group>();
  ++nest.depth;
}

absl::Status Group::End() {
  Nest& nest = PerThread<Nest>();
  if (nest.depth == 0) {
    return Error(HCCL_E_NOT_SUPPORT, "this thread has no group to end; call HcclGroupStart first");
  }
  if (--nest.depth > 0) return absl::OkStatus();
  return std::exchange(nest.group, nullptr)->Submit();
}

void Group::Add(Stream* stream, SpinLock* lock, Build build) {
  members_.push_back(
      {stream == nullptr ? nullptr : stream->shared_from_this(), lock, std::move(build)});
}

void Group::AddOwnMessage(Stream& stream, const void* owner, const Call& call, std::byte* data) {
  own_messages_.push_back({stream.shared_from_this(), owner, call, data, RetainBuffer(data, 1)});
}

void Group::AddBlocking(std::function<absl::Status()> call) {
  blocking_.push_back(std::move(call));
}

absl::Status Group::Submit() {
  // The other calls go ahead even so, because their peers have done nothing wrong.
  absl::Status status = PairOwnMessages();
  status.Update(Enqueue());
  status.Update(RunBlocking());
  return status;
}

absl::Status Group::Enqueue() {
  std::set<SpinLock*> locks;  // Every thread takes them in the same order.
  for (const Member& member : members_) locks.insert(member.lock);
  locks.erase(nullptr);
  std::vector<std::unique_lock<SpinLock>> held;
  held.reserve(locks.size());
  for (SpinLock* lock : locks) held.emplace_back(*lock);

  absl::Status status;
  std::map<Stream*, std::vector<std::unique_ptr<Task>>> by_stream;
  for (const Member& member : members_) {
    absl::StatusOr<std::unique_ptr<Task>> task = member.build();
    status.Update(task.status());
    if (task.ok() && *task) by_stream[member.stream.get()].push_back(*std::move(task));
  }
  for (auto& [stream, tasks] : by_stream) {
    status.Update(stream->Enqueue<ConcurrentTasks>(std::move(tasks)).status());
  }
  return status;
}

absl::Status Group::PairOwnMessages() {
  while (!own_messages_.empty()) {
    const OwnMessage first = own_messages_.front();
    const auto second = std::ranges::find_if(own_messages_, [&](const OwnMessage& other) {
      return other.owner == first.owner && other.call.receives != first.call.receives &&
             other.call.signature.root == first.call.signature.root;
    });
    if (second == own_messages_.end() || second->call.signature != first.call.signature ||
        second->stream != first.stream) {
      return Error(HCCL_E_PARA, Describe(first.call), " has this rank as its peer, so it needs a ",
                   first.call.receives ? "send" : "receive",
                   " of the same count and type on the same stream");
    }
    const Signature& signature = first.call.signature;
    const size_t bytes = signature.count * SizeOf(static_cast<HcclDataType>(signature.type));
    Add(first.stream.get(), nullptr,
        [to = first.call.receives ? first : *second, from = first.call.receives ? *second : first,
         bytes] {
          return std::make_unique<OwnCopy>(to.stream->gpu(), to.data, from.data, bytes,
                                           std::array{to.buffer, from.buffer});
        });
    own_messages_.erase(second);
    own_messages_.erase(own_messages_.begin());
  }
  return absl::OkStatus();
}

absl::Status Group::RunBlocking() {
  std::vector<std::future<absl::Status>> results;
  results.reserve(blocking_.size());
  for (const auto& call : blocking_) results.push_back(std::async(std::launch::async, call));
  absl::Status status;
  for (std::future<absl::Status>& result : results) status.Update(result.get());
  return status;
}

}  // namespace hcclx
