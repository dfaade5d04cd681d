// A trace file: a header, a ring of communicator members, then a ring of records. Little-endian.
// Any change here, or to the values of Operation or Algorithm, needs a new version.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace hcclx::trace {

inline constexpr char kTraceSuffix[] = ".hcclx-trace";
inline constexpr std::array<char, 8> kTraceMagic = {'H', 'C', 'C', 'L', 'X', 'T', 'R', 'C'};
inline constexpr uint32_t kTraceVersion = 1;
inline constexpr uint32_t kTraceMembers = 1024;
inline constexpr uint32_t kNoPeer = ~uint32_t{0};

// Times are nanoseconds of the monotonic clock. Texts are padded with zeros.
struct TraceHeader {
  std::array<char, 8> magic = kTraceMagic;
  uint32_t version = kTraceVersion;
  uint32_t pid = 0;
  uint64_t records = 0;
  uint64_t clock = 0;  // Equal for processes that read the same monotonic clock.
  int64_t opened = 0;
  int64_t opened_wall = 0;  // The same moment, since 1970.
  std::array<char, 64> host{};
};

// One rank of one communicator. In both rings `serial` counts from 1, and is 0 in a slot that is
// unused or half written.
struct TraceMember {
  uint64_t serial = 0;
  uint64_t job = 0;
  uint64_t communicator = 0;
  uint32_t rank = 0;
  uint32_t size = 0;
  uint32_t job_rank = 0;
  uint32_t job_size = 0;
  int64_t device = 0;
  std::array<char, 128> name{};
};

// A call, or an interval within one.
struct TraceRecord {
  enum class Kind : uint8_t { kRunning, kDone, kFailed, kWait, kNotPolled };

  bool is_call() const { return kind <= Kind::kFailed; }

  uint64_t serial = 0;
  int64_t begin = 0;
  int64_t end = 0;     // While it lasts: when the rank was last seen in it.
  int64_t moving = 0;  // The part of a call that was spent on data.
  uint64_t sequence = 0;
  uint64_t count = 0;
  uint32_t call = 0;        // Shared by a call and its intervals.
  uint32_t member = 0;      // A member's serial.
  uint32_t peer = kNoPeer;  // Of a message or a wait: a rank in the job.
  uint32_t root = 0;
  Kind kind = Kind::kRunning;
  uint8_t operation = 0;
  uint8_t type = 0;
  uint8_t reduction = 0;
  uint8_t algorithm = 0;
  uint8_t receives = 0;
  uint16_t result = 0;  // An HcclResult.
};

static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(TraceHeader) == 112 && sizeof(TraceMember) == 176 &&
              sizeof(TraceRecord) == 72);

}  // namespace hcclx::trace
