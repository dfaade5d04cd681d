#include "hcomm/context/context_manager.h"

#include <utility>

namespace hcclx::context {

absl::Status ContextManager::Initialize(const std::function<absl::Status()>& acquire,
                                        std::function<absl::Status()> release) {
  const std::lock_guard lock(mutex_);
  if (held_) {
    ++held_->count;
    return absl::OkStatus();
  }
  HCCLX_ASSIGN_OR_RETURN(const auto context, CurrentContext());
  auto held = std::make_unique<Held>(context, std::move(release));
  HCCLX_RETURN_IF_ERROR(acquire());
  held_ = std::move(held);
  return absl::OkStatus();
}

absl::Status ContextManager::Finalize() {
  const std::lock_guard lock(mutex_);
  if (!held_ || --held_->count > 0) return absl::OkStatus();
  return Release();
}

absl::Status ContextManager::FinalizeAll() {
  const std::lock_guard lock(mutex_);
  return held_ ? Release() : absl::OkStatus();
}

absl::Status ContextManager::Release() {
  const std::unique_ptr<Held> held = std::move(held_);
  const ScopedBinding bound(held->context);
  return held->release();
}

}  // namespace hcclx::context
