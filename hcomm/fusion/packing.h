// Copies a bucket's tensors into one buffer and back, in stream order.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "base/status.h"
#include "transport/device/allocations.h"
#include "transport/device/stream.h"

namespace hcclx {

// Where one side of a bucket lies. Tensors that lie end to end in one allocation form one run.
class Runs {
 public:
  void Append(void* data, size_t bytes);

  bool scattered() const { return runs_.size() > 1; }
  // Null if there are no bytes.
  void* start() const { return runs_.empty() ? nullptr : runs_.front().data(); }

 private:
  friend class Packing;

  std::vector<std::span<std::byte>> runs_;
  std::vector<BufferRef> buffers_;
};

// One task for all the runs: a task for each would cost much of what fusion saves.
class Packing {
 public:
  enum class Direction : bool { kPack, kUnpack };

  static absl::StatusOr<std::shared_ptr<Packing>> Enqueue(Stream& stream, Direction direction,
                                                          Runs runs, void* packed);

  Packing(Gpu* gpu, Direction direction, Runs runs, void* packed);

  // Once this returns, the task touches no memory.
  void Cancel();

  Progress Advance(absl::Status& error);

 private:
  Gpu* const gpu_;
  const Direction direction_;
  std::mutex mutex_;
  std::vector<std::span<std::byte>> runs_;
  std::vector<BufferRef> buffers_;
  size_t next_ = 0;
  std::byte* packed_;
};

}  // namespace hcclx
