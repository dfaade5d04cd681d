#include "hcomm/trace/trace_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <filesystem>

#include "absl/cleanup/cleanup.h"
#include "base/fd.h"
#include "base/hash.h"
#include "base/text.h"
#include "hcomm/bootstrap/identity.h"

namespace hcclx::trace {
namespace {

constexpr size_t kRecordsOffset = sizeof(TraceHeader) + kTraceMembers * sizeof(TraceMember);

TraceHeader MakeHeader(uint64_t records) {
  struct stat time_namespace {};
  stat("/proc/self/ns/time", &time_namespace);
  const std::chrono::nanoseconds wall = std::chrono::system_clock::now().time_since_epoch();
  TraceHeader header = {.pid = static_cast<uint32_t>(getpid()),
                        .records = records,
                        .clock = StableHash(bootstrap::MachineId(), time_namespace.st_ino),
                        .opened = TraceNow(),
                        .opened_wall = wall.count()};
  bootstrap::HostName().copy(header.host.data(), header.host.size());
  return header;
}

// Returns errno, or zero. Without the space, a later store to the mapping would raise SIGBUS.
int Fill(int fd, const TraceHeader& header, size_t bytes) {
  // Growing past the limit would raise SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) return EFBIG;
  if (write(fd, &header, sizeof(header)) < 0) return errno;
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(fd, 0, static_cast<off_t>(bytes));
  return error;
}

// The process may be killed between any two stores, so the serial goes first and comes back last.
template <typename Entry>
void Replace(Entry& slot, Entry entry) {
  const uint64_t serial = std::exchange(entry.serial, 0);
  slot.serial = 0;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  slot = entry;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  slot.serial = serial;
}

auto KeyOf(const TraceMember& member) {
  return std::tuple(member.job, member.communicator, member.rank);
}

}  // namespace

absl::StatusOr<std::shared_ptr<TraceFile>> TraceFile::Create(const std::string& directory,
                                                             uint64_t records) {
  const size_t bytes = kRecordsOffset + records * sizeof(TraceRecord);
  const auto failure = [&](int error) {
    return Error(HCCL_E_OPEN_FILE_FAILURE, "cannot write a trace of ", bytes, " bytes in ",
                 Printable(directory), ": ", std::generic_category().message(error));
  };
  std::error_code unmade;
  std::filesystem::create_directories(directory, unmade);
  if (unmade) return failure(unmade.value());
  const std::string path =
      absl::StrCat(directory, "/", getpid(), "-", absl::Hex(RandomId()), kTraceSuffix);
  const StdioGuard guard;
  const int fd = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (fd < 0) return failure(errno);
  const absl::Cleanup close_fd = [&] { close(fd); };
  absl::Cleanup remove_file = [&] { unlink(path.c_str()); };
  if (const int error = Fill(fd, MakeHeader(records), bytes)) return failure(error);
  // Otherwise the first call would pay for reading the file ahead.
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
  if (mapping == MAP_FAILED) return failure(errno);
  std::move(remove_file).Cancel();
  return std::make_shared<TraceFile>(std::span(static_cast<std::byte*>(mapping), bytes));
}

TraceFile::TraceFile(std::span<std::byte> mapping)
    : mapping_(mapping),
      members_(reinterpret_cast<TraceMember*>(&mapping[sizeof(TraceHeader)]), kTraceMembers),
      records_(reinterpret_cast<TraceRecord*>(&mapping[kRecordsOffset]),
               (mapping.size() - kRecordsOffset) / sizeof(TraceRecord)) {}

TraceFile::~TraceFile() { munmap(mapping_.data(), mapping_.size()); }

uint32_t TraceFile::AddMember(TraceMember member) {
  const std::lock_guard lock(mutex_);
  const auto [entry, added] = member_serials_.try_emplace(KeyOf(member), last_member_ + 1);
  if (added) {
    TraceMember& slot = members_[last_member_ % kTraceMembers];
    if (slot.serial != 0) member_serials_.erase(KeyOf(slot));
    member.serial = ++last_member_;
    Replace(slot, member);
  }
  return entry->second;
}

void TraceFile::Store(TraceRecord& record) {
  const std::lock_guard lock(mutex_);
  if (record.serial == 0 || last_record_ - record.serial >= records_.size()) {
    record.serial = ++last_record_;
    Replace(records_[(record.serial - 1) % records_.size()], record);
    return;
  }
  // Each of these is valid without the others.
  TraceRecord& slot = records_[(record.serial - 1) % records_.size()];
  slot.end = record.end;
  slot.moving = record.moving;
  slot.result = record.result;
  slot.kind = record.kind;
}

}  // namespace hcclx::trace
