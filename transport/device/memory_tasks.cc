#include "transport/device/memory_tasks.h"

#include <algorithm>
#include <functional>

#include "transport/device/allocations.h"
#include "transport/device/gpu.h"

namespace hcclx {
namespace {

// About a millisecond's worth.
size_t BytesPerPoll(const Gpu* gpu) { return gpu == nullptr ? size_t{4} << 20 : size_t{256} << 20; }

class CopyTask : public Task {
 public:
  CopyTask(Gpu* gpu, void* to, const void* from, size_t bytes)
      : gpu_(gpu),
        to_(static_cast<std::byte*>(to)),
        from_(static_cast<const std::byte*>(from)),
        left_(bytes),
        buffers_{RetainBuffer(to, bytes), RetainBuffer(from, bytes)} {}

  Progress Poll(absl::Status& error) override {
    const size_t piece = std::min(left_, BytesPerPoll(gpu_));
    left_ -= piece;
    // A destination that overlaps the source's end must be written back to front.
    if (std::less<>()(from_, to_) && std::less<>()(to_, from_ + left_ + piece)) {
      error = CopyOn(gpu_, to_ + left_, from_ + left_, piece);
    } else {
      error = CopyOn(gpu_, to_, from_, piece);
      to_ += piece;
      from_ += piece;
    }
    return left_ == 0 || !error.ok() ? Progress::kDone : Progress::kAdvanced;
  }

 private:
  Gpu* gpu_;
  std::byte* to_;
  const std::byte* from_;
  size_t left_;
  const std::array<BufferRef, 2> buffers_;
};

class FillTask : public Task {
 public:
  FillTask(Gpu* gpu, void* to, uint8_t value, size_t bytes)
      : gpu_(gpu),
        to_(static_cast<std::byte*>(to)),
        left_(bytes),
        value_(value),
        buffer_(RetainBuffer(to, bytes)) {}

  Progress Poll(absl::Status& error) override {
    const size_t piece = std::min(left_, BytesPerPoll(gpu_));
    error = FillOn(gpu_, to_, value_, piece);
    to_ += piece;
    left_ -= piece;
    return left_ == 0 || !error.ok() ? Progress::kDone : Progress::kAdvanced;
  }

 private:
  Gpu* gpu_;
  std::byte* to_;
  size_t left_;
  uint8_t value_;
  const BufferRef buffer_;
};

bool IsPinned(const Stream& stream, const void* data) {
  return !AllocationAround(data).empty() || (stream.gpu() != nullptr && stream.gpu()->Knows(data));
}

absl::Status Finish(Stream& stream, uint64_t position) {
  stream.WaitFor(position, kNever);
  return stream.stopped() ? stream.PeekError() : absl::OkStatus();
}

}  // namespace

absl::Status EnqueueCopy(Stream& stream, void* to, const void* from, size_t bytes) {
  HCCLX_ASSIGN_OR_RETURN(const uint64_t position,
                         stream.Enqueue<CopyTask>(stream.gpu(), to, from, bytes));
  const bool pinned = IsPinned(stream, to) && IsPinned(stream, from);
  return pinned ? absl::OkStatus() : Finish(stream, position);
}

absl::Status EnqueueFill(Stream& stream, void* to, uint8_t value, size_t bytes) {
  HCCLX_ASSIGN_OR_RETURN(const uint64_t position,
                         stream.Enqueue<FillTask>(stream.gpu(), to, value, bytes));
  return IsPinned(stream, to) ? absl::OkStatus() : Finish(stream, position);
}

}  // namespace hcclx
