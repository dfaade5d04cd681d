#include "hcomm/fusion/packing.h"

#include <algorithm>
#include <utility>

#include "transport/device/gpu.h"

namespace hcclx {
namespace {

constexpr size_t kBytesPerPoll = size_t{256} << 10;
constexpr size_t kBytesPerGpuPoll = size_t{256} << 20;

class PackingTask : public Task {
 public:
  explicit PackingTask(std::shared_ptr<Packing> packing) : packing_(std::move(packing)) {}

  Progress Poll(absl::Status& error) override { return packing_->Advance(error); }

 private:
  const std::shared_ptr<Packing> packing_;
};

}  // namespace

void Runs::Append(void* data, size_t bytes) {
  if (bytes == 0) return;
  if (!runs_.empty() && runs_.back().data() + runs_.back().size() == data &&
      AllocationAround(data).data() != data) {
    runs_.back() = {runs_.back().data(), runs_.back().size() + bytes};
  } else {
    runs_.emplace_back(static_cast<std::byte*>(data), bytes);
  }
  buffers_.push_back(RetainBuffer(data, bytes));
}

absl::StatusOr<std::shared_ptr<Packing>> Packing::Enqueue(Stream& stream, Direction direction,
                                                          Runs runs, void* packed) {
  auto packing = std::make_shared<Packing>(stream.gpu(), direction, std::move(runs), packed);
  HCCLX_RETURN_IF_ERROR(stream.Enqueue<PackingTask>(packing).status());
  return packing;
}

Packing::Packing(Gpu* gpu, Direction direction, Runs runs, void* packed)
    : gpu_(gpu),
      direction_(direction),
      runs_(std::move(runs.runs_)),
      buffers_(std::move(runs.buffers_)),
      packed_(static_cast<std::byte*>(packed)) {
  buffers_.push_back(RetainBuffer(packed, 1));
}

void Packing::Cancel() {
  const std::lock_guard lock(mutex_);
  next_ = runs_.size();
}

Progress Packing::Advance(absl::Status& error) {
  const std::lock_guard lock(mutex_);
  for (size_t budget = gpu_ == nullptr ? kBytesPerPoll : kBytesPerGpuPoll;
       budget > 0 && next_ < runs_.size();) {
    std::span<std::byte>& run = runs_[next_];
    const size_t bytes = std::min(budget, run.size());
    error = direction_ == Direction::kPack ? CopyOn(gpu_, packed_, run.data(), bytes)
                                           : CopyOn(gpu_, run.data(), packed_, bytes);
    if (!error.ok()) return Progress::kDone;
    packed_ += bytes;
    budget -= bytes;
    run = run.subspan(bytes);
    if (run.empty()) ++next_;
  }
  return next_ == runs_.size() ? Progress::kDone : Progress::kAdvanced;
}

}  // namespace hcclx
