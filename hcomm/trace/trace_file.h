// One process's trace. It is a shared mapping, so the kernel keeps what a killed process wrote.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <tuple>

#include "base/clock.h"
#include "base/status.h"
#include "hcomm/trace/format.h"

namespace hcclx::trace {

inline int64_t TraceNow() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

// Any thread may call any of these.
class TraceFile {
 public:
  // Makes the directory if need be, and takes all of the file's disk space at once.
  static absl::StatusOr<std::shared_ptr<TraceFile>> Create(const std::string& directory,
                                                           uint64_t records);

  explicit TraceFile(std::span<std::byte> mapping);
  ~TraceFile();
  TraceFile(const TraceFile&) = delete;
  TraceFile& operator=(const TraceFile&) = delete;

  // The member's serial. It is added if the file lacks it.
  uint32_t AddMember(TraceMember member);

  // Updates the record's slot, or gives it one if it has none or the ring has overtaken it.
  void Store(TraceRecord& record);

 private:
  const std::span<std::byte> mapping_;
  const std::span<TraceMember> members_;
  const std::span<TraceRecord> records_;

  std::mutex mutex_;
  std::map<std::tuple<uint64_t, uint64_t, uint32_t>, uint32_t> member_serials_;
  uint64_t last_member_ = 0;
  uint64_t last_record_ = 0;
};

}  // namespace hcclx::trace
