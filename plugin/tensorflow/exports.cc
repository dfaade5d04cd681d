// What the kernels call, and what the stand-in packages call through ctypes.
#include <span>
#include <utility>

#include "base/hash.h"
#include "plugin/tensorflow/runs.h"
#include "plugin/tensorflow/system.h"

namespace hcclx::tf {

void Execute(std::shared_ptr<const Node> node, std::unique_ptr<Invocation> invocation) {
  const auto request = std::make_shared<Request>();
  request->id = IdOf(*node, invocation->iteration());
  request->node = std::move(node);
  request->invocation = std::move(invocation);
  request->awaited = true;
  const Status status = StatusOf([&] {
    System& system = System::Get();
    system.Start(/*again=*/true);
    std::unique_lock lock(Mutex());
    const Group group = system.GroupOf(request->node->group);
    lock.unlock();
    request->operands = Operands(*request->node, *request->invocation, group);

    // Under the mutex, so that the request neither ends nor is cancelled halfway.
    lock.lock();
    if (system.GroupOf(request->node->group).comm != group.comm) {
      throw Failure(kCancelled, "its group was destroyed");
    }
    const auto cancel = [weak = std::weak_ptr(request)] {
      if (const std::shared_ptr<Request> cancelled = weak.lock()) cancelled->Cancel();
    };
    if (!request->invocation->OnCancel(cancel)) throw Failure(kCancelled, "its run was cancelled");
    Runs::Get().Assign(*request);
    system.Submit(request);
  });
  if (!status.ok()) request->Finish(status);
}

Status InitializeSystem() {
  return StatusOf([] { System::Get().Start(/*again=*/true); });
}

Status ShutdownSystem() {
  return StatusOf([] { System::Get().Shutdown(); });
}

namespace {

// Leaves the text of a failure for aclGetRecentErrMsg.
template <typename Body>
int32_t CodeOf(Body body) {
  const Status status = StatusOf(body);
  if (!status.ok()) HcclxSetRecentErrMsg(status.text.c_str());
  return status.code;
}

using PlanHandle = std::shared_ptr<const Plan>;

}  // namespace

// npu_bridge/_plan.py has the same fields.
struct PlanKey {
  const char* group;
  const char* key;
};

struct PlanEntry {
  const char* group;
  const char* key;
  const uint8_t* ancestors;  // A bit for each entry.
  uint32_t bucket;           // 0 if it is not fused.
  bool once_per_run;
};

#pragma GCC visibility push(default)
extern "C" {

int32_t HcclxTfStart(bool again) {
  return CodeOf([&] { System::Get().Start(again); });
}

int32_t HcclxTfShutdown() {
  return CodeOf([] { System::Get().Shutdown(); });
}

int32_t HcclxTfDestroyGroup(const char* name) {
  return CodeOf([&] { System::Get().DestroyGroup(name); });
}

int32_t HcclxTfDataType(int32_t type) { return HcclTypeOf(type); }

int32_t HcclxTfCreatePlan(const PlanEntry* entries, size_t count, const PlanKey* counted,
                          size_t counted_size, void** handle) {
  return CodeOf([&] {
    auto plan = std::make_shared<Plan>();
    std::map<uint32_t, uint64_t> hashes;
    for (const PlanEntry& given : std::span(entries, count)) {
      Plan::Entry& entry = plan->entries.emplace_back();
      entry.node = std::make_shared<Node>(Node{.key = given.key, .group = given.group});
      entry.once_per_run = given.once_per_run;
      for (size_t i = 0; i < count; ++i) {
        entry.ancestors.push_back((given.ancestors[i / 8] >> i % 8 & 1) != 0);
      }
      const uint64_t id = IdOf(*entry.node, 0);
      plan->indexes.emplace(id, plan->entries.size() - 1);
      hashes[given.bucket] = StableHashOfNumber(id, hashes[given.bucket]);
    }
    for (size_t i = 0; i < count; ++i) {
      if (entries[i].bucket == 0) continue;
      ++plan->bucket_sizes[plan->entries[i].bucket = hashes[entries[i].bucket]];
    }
    for (const auto& [group, key] : std::span(counted, counted_size)) {
      plan->counted.push_back({.key = key, .group = group});
    }
    *handle = new PlanHandle(std::move(plan));
  });
}

void HcclxTfDestroyPlan(void* plan) { delete static_cast<PlanHandle*>(plan); }

int32_t HcclxTfBeginRun(void* plan, int32_t deadlock_after_seconds, void** run) {
  return CodeOf([&] {
    System::Get().Start(/*again=*/true);
    std::unique_lock lock(Mutex());
    *run = Runs::Get().Begin(lock, *static_cast<PlanHandle*>(plan),
                             std::chrono::seconds(deadlock_after_seconds));
  });
}

int32_t HcclxTfEndRun(void* plan, void* run, int32_t code, const char* text) {
  return CodeOf([&] {
    const std::lock_guard lock(Mutex());
    for (const auto& skipped : Runs::Get().End(static_cast<Run*>(run), {code, text})) {
      // Nobody waits for this rank in a group that has failed.
      StatusOf([&] { System::Get().Submit(skipped); });
    }
    if (code == kOk || run == nullptr) return;
    for (const Node& node : (*static_cast<PlanHandle*>(plan))->counted) {
      StatusOf([&] { System::Get().CountFailedRun(node); });
    }
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace hcclx::tf
