#include "tools/hcclx/timeline.h"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <set>
#include <tuple>

#include "base/text.h"
#include "hcomm/schedule/algorithms.h"

namespace hcclx {
namespace {

constexpr uint32_t kMostRanks = 65536;
// 73 years: sums of a few such times cannot overflow.
constexpr int64_t kLatest = int64_t{1} << 61;

struct File {
  std::string path;
  trace::TraceHeader header;
  std::vector<trace::TraceMember> members;
};

template <size_t kSize>
std::string TextOf(const std::array<char, kSize>& text) {
  return {text.data(), strnlen(text.data(), kSize)};
}

template <typename T>
bool Read(std::istream& in, T& value) {
  return in.read(reinterpret_cast<char*>(&value), sizeof(value)).good();
}

bool IsTime(int64_t time) { return time >= 0 && time < kLatest; }

template <typename... Parts>
absl::Status FileError(const std::string& path, const Parts&... why) {
  return Error(HCCL_E_PARA, Printable(path), " ", why...);
}

absl::StatusOr<std::set<std::string>> ListFiles(const std::vector<std::string>& inputs) {
  std::set<std::string> paths;
  for (const std::string& input : inputs) {
    std::error_code error;
    if (std::filesystem::is_regular_file(input, error)) {
      paths.insert(input);
      continue;
    }
    for (const auto& entry : std::filesystem::directory_iterator(input, error)) {
      if (entry.path().extension() == trace::kTraceSuffix && entry.is_regular_file()) {
        paths.insert(entry.path());
      }
    }
    if (error) return FileError(input, "cannot be read: ", error.message());
  }
  return paths;
}

absl::StatusOr<File> ReadMembers(const std::string& path) {
  File file = {.path = path};
  std::ifstream in(path, std::ios::binary);
  if (!in) return SystemError(absl::StrCat("cannot read ", Printable(path)));
  if (in.peek() == EOF) return file;  // Its process was killed while creating it.
  if (!Read(in, file.header) || file.header.magic != trace::kTraceMagic) {
    return FileError(path, "is not a trace that hcclx wrote");
  }
  if (file.header.version != trace::kTraceVersion) {
    return FileError(path, "has format version ", file.header.version,
                     " but this hcclx reads version ", trace::kTraceVersion,
                     "; use the hcclx command of the library that wrote it");
  }
  if (!IsTime(file.header.opened) || !IsTime(file.header.opened_wall / 2)) {
    return FileError(path, "is damaged: its header has an impossible time");
  }
  trace::TraceMember member;
  for (uint32_t slot = 0; slot < trace::kTraceMembers && Read(in, member); ++slot) {
    if (member.serial == 0) continue;
    if (member.job_rank >= member.job_size || member.job_size > kMostRanks) {
      return FileError(path, "is damaged: it has rank ", member.job_rank, " of ", member.job_size);
    }
    file.members.push_back(member);
  }
  std::ranges::sort(file.members, {}, &trace::TraceMember::serial);
  return file;
}

// A run is the processes that jobs tie together. Leaves the other files in `files`.
std::vector<File> TakeNewestRun(std::vector<File>& files) {
  std::ranges::sort(files, {}, [](const File& file) { return file.header.opened_wall; });
  std::set<uint64_t> jobs = {files.back().members.front().job};
  const auto unrelated = [&](const File& file) {
    return std::ranges::none_of(file.members,
                                [&](const auto& member) { return jobs.contains(member.job); });
  };
  std::vector<File> run;
  for (auto related = files.begin();
       (related = std::stable_partition(files.begin(), files.end(), unrelated)) != files.end();
       files.erase(related, files.end())) {
    for (auto file = related; file != files.end(); ++file) {
      for (const trace::TraceMember& member : file->members) jobs.insert(member.job);
      run.push_back(std::move(*file));
    }
  }
  return run;
}

// A program may be in several jobs at once, one for each root info. One device of one process has
// the same number in all of them.
class RankNumbering {
 public:
  explicit RankNumbering(const std::vector<File>& run) {
    // Of the largest jobs, the one that its processes joined first.
    std::tuple<uint32_t, uint64_t> best;
    for (const File& file : run) {
      for (const trace::TraceMember& member : file.members) {
        if (const std::tuple priority(member.job_size, ~member.serial); priority > best) {
          best = priority;
          main_ = member;
        }
      }
    }
    std::map<std::tuple<uint64_t, uint32_t, int64_t>, uint32_t> by_device;
    uint32_t next = main_.job_size;
    for (const bool in_main : {true, false}) {
      for (const File& file : run) {
        for (const trace::TraceMember& member : file.members) {
          if ((member.job == main_.job) != in_main) continue;
          const auto [number, added] =
              by_device.try_emplace({file.header.clock, file.header.pid, member.device},
                                    in_main ? member.job_rank : next);
          if (added && !in_main) ++next;
          others_[{member.job, member.job_rank}] = number->second;
        }
      }
    }
  }

  uint32_t main_size() const { return main_.job_size; }

  // kNoPeer if unknown.
  uint32_t Of(uint64_t job, uint32_t job_rank) const {
    if (job == main_.job) return job_rank < main_.job_size ? job_rank : trace::kNoPeer;
    const auto found = others_.find({job, job_rank});
    return found == others_.end() ? trace::kNoPeer : found->second;
  }

 private:
  trace::TraceMember main_;
  std::map<std::pair<uint64_t, uint32_t>, uint32_t> others_;
};

bool IsValid(const trace::TraceRecord& record) {
  return IsTime(record.begin) && IsTime(record.end) && record.begin <= record.end &&
         IsTime(record.moving) && record.kind <= trace::TraceRecord::Kind::kNotPolled &&
         record.operation <= static_cast<uint8_t>(Operation::kSendRecv) &&
         record.algorithm <= static_cast<uint8_t>(Algorithm::kDoubling);
}

// In the order of their beginnings.
std::vector<trace::TraceRecord> ReadRecords(const File& file, Timeline& timeline) {
  std::ifstream in(file.path, std::ios::binary);
  in.seekg(sizeof(trace::TraceHeader) + trace::kTraceMembers * sizeof(trace::TraceMember));
  std::vector<trace::TraceRecord> records;
  uint64_t slot = 0;
  uint64_t damaged = 0;
  for (trace::TraceRecord record; slot < file.header.records && Read(in, record); ++slot) {
    if (record.serial == 0) continue;
    if (IsValid(record)) {
      records.push_back(record);
    } else {
      ++damaged;
    }
  }
  if (damaged > 0 || slot < file.header.records) {
    timeline.notes.push_back(absl::StrCat(
        Printable(file.path), " is damaged or cut short: ", damaged + file.header.records - slot,
        " of its ", file.header.records, " slots were left out."));
  }
  std::ranges::sort(records, {},
                    [](const auto& record) { return std::tie(record.begin, record.serial); });
  return records;
}

// The time from which the ring holds everything.
int64_t CompleteSince(const File& file, const std::vector<trace::TraceRecord>& records) {
  const auto wrapped = [&](const auto& record) { return record.serial > file.header.records; };
  if (std::ranges::none_of(records, wrapped)) return Timeline::kSinceStart;
  return std::ranges::min(records, {}, &trace::TraceRecord::serial).end;
}

void AddFile(const File& file, const RankNumbering& numbering, Timeline& timeline) {
  const std::vector<trace::TraceRecord> records = ReadRecords(file, timeline);
  const int64_t complete_since = CompleteSince(file, records);
  timeline.wall_minus_clock[file.header.clock] = file.header.opened_wall - file.header.opened;
  std::map<uint64_t, std::pair<const trace::TraceMember*, Timeline::Rank*>> members;
  for (const trace::TraceMember& member : file.members) {
    Timeline::Rank& rank = timeline.ranks[numbering.Of(member.job, member.job_rank)];
    rank.recorded = true;
    rank.host = TextOf(file.header.host);
    rank.pid = file.header.pid;
    rank.clock = file.header.clock;
    rank.complete_since = std::max(rank.complete_since, complete_since);
    rank.members.push_back(&timeline.members.emplace_back(member));
    members[member.serial] = {rank.members.back(), &rank};
  }
  // By member and id: its place in its rank.
  std::map<std::pair<uint32_t, uint32_t>, size_t> calls;
  for (trace::TraceRecord record : records) {
    const auto found = members.find(record.member);
    if (found == members.end()) continue;
    const auto [member, rank] = found->second;
    record.peer = numbering.Of(member->job, record.peer);
    if (record.is_call()) {
      calls[{record.member, record.call}] = rank->calls.size();
      rank->calls.push_back({record, member});
    } else if (const auto call = calls.find({record.member, record.call}); call != calls.end()) {
      Timeline::Entry& entry = rank->calls[call->second];
      // A killed rank may have stored the interval, but not yet the call.
      entry.record.end = std::max(entry.record.end, record.end);
      entry.intervals.push_back({record.begin, record.end, record.peer,
                                 record.kind == trace::TraceRecord::Kind::kNotPolled});
    }
  }
}

}  // namespace

Call Timeline::Entry::call() const {
  return {.signature = {.sequence = record.sequence,
                        .count = record.count,
                        .root = record.root,
                        .operation = record.operation,
                        .type = record.type,
                        .reduction = record.reduction,
                        .algorithm = record.algorithm},
          .peer = record.peer,
          .receives = record.receives != 0};
}

int64_t Timeline::Entry::away() const {
  int64_t sum = 0;
  for (const Interval& interval : intervals)
    sum += interval.away ? interval.end - interval.begin : 0;
  return sum;
}

int64_t Timeline::Entry::waiting() const {
  return std::max<int64_t>(record.end - record.begin - record.moving - away(), 0);
}

std::string NameOf(const trace::TraceMember& member) { return TextOf(member.name); }

absl::StatusOr<Timeline> ReadTimeline(const std::vector<std::string>& inputs) {
  HCCLX_ASSIGN_OR_RETURN(const std::set<std::string> paths, ListFiles(inputs));
  std::vector<File> files;
  for (const std::string& path : paths) {
    HCCLX_ASSIGN_OR_RETURN(File file, ReadMembers(path));
    if (!file.members.empty()) files.push_back(std::move(file));
  }
  if (files.empty()) {
    return FileError(inputs.front(), "holds no rank's trace; run the job with HCCLX_TRACE=DIR");
  }
  const std::vector<File> run = TakeNewestRun(files);
  const RankNumbering numbering(run);
  Timeline timeline;
  if (!files.empty()) {
    timeline.notes.push_back(absl::StrCat("Files of earlier runs were left out: ", files.size(),
                                          ". Name a run's files to see it."));
  }
  for (uint32_t rank = 0; rank < numbering.main_size(); ++rank) timeline.ranks[rank];
  for (const File& file : run) AddFile(file, numbering, timeline);
  for (auto& [number, rank] : timeline.ranks) {
    std::ranges::stable_sort(rank.calls, {}, [](const auto& entry) { return entry.record.begin; });
  }
  return timeline;
}

}  // namespace hcclx
