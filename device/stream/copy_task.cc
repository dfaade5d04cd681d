#include "device/stream/copy_task.h"

#include <algorithm>
#include <functional>

namespace hcclx::device {

Progress CopyTask::Poll(absl::Status& error) {
  const auto lock = handle_ ? std::unique_lock(handle_->mutex) : std::unique_lock<std::mutex>();
  if (handle_ && handle_->cancelled) return Progress::kDone;
  for (size_t budget = device_.traits.bytes_per_poll; next_ < ranges_.size() && error.ok();) {
    if (budget == 0) return Progress::kAdvanced;
    CopyRange& range = ranges_[next_];
    const size_t piece = std::min(budget, range.bytes);
    // A destination that overlaps the source's end must be written back to front.
    const bool backwards = range.from != nullptr && std::less<>()(range.from, range.to) &&
                           std::less<>()(range.to, range.from + range.bytes);
    budget -= piece;
    range.bytes -= piece;
    if (range.from == nullptr) {
      error = device_.Fill(range.to + range.bytes, range.value, piece);
    } else if (backwards) {
      error = device_.Copy(range.to + range.bytes, range.from + range.bytes, piece);
    } else {
      error = device_.Copy(range.to, range.from, piece);
      range.to += piece;
      range.from += piece;
    }
    if (range.bytes == 0) ++next_;
  }
  return Progress::kDone;
}

absl::Status EnqueueCopy(Stream& stream, CopyRange range) {
  const auto pageable = [&](const void* data) {
    return data != nullptr && AllocationAround(data).empty() &&
           !stream.device().IsDriverMemory(data);
  };
  const bool waits = pageable(range.to) || pageable(range.from);
  HCCLX_ASSIGN_OR_RETURN(const uint64_t position,
                         stream.Enqueue<CopyTask>(stream.device(), std::vector{std::move(range)}));
  if (!waits) return absl::OkStatus();
  stream.WaitFor(position, kNever);
  return stream.stopped() ? stream.PeekError() : absl::OkStatus();
}

}  // namespace hcclx::device
