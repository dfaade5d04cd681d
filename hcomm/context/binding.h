// Remembering a thread's device and context, to work on them from another thread.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "base/status.h"
#include "transport/device/context.h"

namespace hcclx {

// Can be entered even after its device has been reset or its context destroyed.
class Binding {
 public:
  static absl::StatusOr<Binding> OfThisThread();

  int32_t device() const { return context_->device(); }
  int32_t physical_device() const { return context_->physical_device(); }
  Gpu* gpu() const { return context_->gpu(); }
  const std::shared_ptr<Context>& context() const { return context_; }

 private:
  explicit Binding(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  std::shared_ptr<Context> context_;
};

// Binds this thread, then gives it back the binding that it had, including none. On a card the same
// goes for its CUDA context.
class ScopedBinding {
 public:
  static absl::StatusOr<ScopedBinding> Enter(const Binding& binding);

  ScopedBinding(ScopedBinding&& other) noexcept
      : own_(std::exchange(other.own_, std::nullopt)), own_cuda_context_(other.own_cuda_context_) {}
  ScopedBinding& operator=(ScopedBinding&&) = delete;
  ~ScopedBinding();

 private:
  explicit ScopedBinding(const Binding& binding);

  std::optional<ThreadBinding> own_;
  std::optional<void*> own_cuda_context_;
};

}  // namespace hcclx
