#include "plugin/tensorflow/request.h"

#include <utility>

#include "base/hash.h"
#include "base/lifetime.h"

namespace hcclx::tf {

std::mutex& Mutex() { return ProcessWide<std::mutex>(); }

uint64_t IdOf(const Node& node, uint64_t iteration) {
  return StableHash(node.key, StableHashOfNumber(iteration, StableHash(node.group)));
}

void Request::Finish(const Status& status) {
  {
    const std::lock_guard lock(Mutex());
    *stage = Stage::kDone;
    if (!std::exchange(awaited, false)) return;
  }
  invocation->Finish(status.ok() ? status : Status{status.code, node->name + ": " + status.text});
}

void Request::Cancel() {
  {
    const std::lock_guard lock(Mutex());
    const bool running = *stage == Stage::kRunning;
    // All ranks are in a collective that runs, so it ends soon.
    if (!awaited || (running && !is_message())) return;
    if (!running && !StatusOf([&] { operands.CopyInput(); }).ok()) return;
    awaited = false;
  }
  invocation->Finish({kCancelled, node->name + ": its run was cancelled"});
}

}  // namespace hcclx::tf
