#include "tools/hcclx/status.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <list>
#include <set>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "tools/hcclx/status_view.h"
#include "transport/net/framed_connection.h"

namespace hcclx {
namespace {

constexpr Duration kGreetWithin = std::chrono::seconds(1);
constexpr Duration kReplyWithin = std::chrono::seconds(4);  // Beyond a survey's own limit.
constexpr Duration kWatchEvery = std::chrono::seconds(1);

// What a process's descriptors point to, such as "socket:[41]".
absl::StatusOr<std::set<std::string>> FilesOf(uint32_t pid) {
  std::error_code error;
  const std::filesystem::directory_iterator entries(absl::StrCat("/proc/", pid, "/fd"), error);
  if (error)
    return Error(HCCL_E_NOT_FOUND, "cannot look into process ", pid, ": ", error.message());
  std::set<std::string> files;
  for (const auto& entry : entries) files.insert(std::filesystem::read_symlink(entry, error));
  return files;
}

// The names on which this user's ranks listen.
absl::StatusOr<std::set<std::string>> FindRanks(uint32_t pid) {
  enum Column : uint8_t { kInode = 6, kPath = 7 };
  std::set<std::string> files;
  if (pid != 0) {
    HCCLX_ASSIGN_OR_RETURN(files, FilesOf(pid));
  }
  std::ifstream table("/proc/net/unix");
  if (!table) return SystemError("cannot read /proc/net/unix");
  const std::string prefix = absl::StrCat("@", transport::LocalNamePrefix(), "rank.");
  std::set<std::string> names;
  for (std::string line; std::getline(table, line);) {
    const std::vector<std::string> columns = absl::StrSplit(line, ' ', absl::SkipEmpty());
    if (columns.size() <= kPath || !absl::StartsWith(columns[kPath], prefix)) continue;
    if (pid == 0 || files.contains(absl::StrCat("socket:[", columns[kInode], "]"))) {
      names.insert(columns[kPath].substr(1));
    }
  }
  return names;
}

// Greets every rank, and has the first of each job to answer survey the rest.
class StatusCollector {
 public:
  explicit StatusCollector(uint32_t history) : history_(history) {}

  Snapshot Run(const std::set<std::string>& names) {
    for (const std::string& name : names) Greet(name);
    reactor_.After(kGreetWithin, [this] {
      awaiting_greetings_ = false;
      StopIfDone();
    });
    StopIfDone();
    reactor_.Run();
    for (const Rank& rank : ranks_) {
      const int pid = transport::PeerCredentials(rank.connection->socket()).pid;
      if (rank.stage != Stage::kDone && pid != 0) snapshot_.unanswering_pids.insert(pid);
    }
    return snapshot_;
  }

 private:
  enum class Stage : uint8_t { kGreeting, kSurveying, kLate, kDone };
  struct Rank {
    std::shared_ptr<transport::FramedConnection> connection;
    Stage stage = Stage::kGreeting;
  };

  void Greet(const std::string& name) {
    Rank& rank = ranks_.emplace_back();
    rank.connection = transport::FramedConnection::Dial(
        reactor_, {{.local_name = name}, {.purpose = transport::Hello::kStatus}},
        {.on_frame = [this, &rank](transport::FramedConnection&,
                                   const std::string& frame) { OnReply(rank, frame); },
         .on_close =
             [this, &rank](transport::FramedConnection&, const absl::Status&) {
               rank.stage = Stage::kDone;
               StopIfDone();
             }});
    rank.connection->Send(wire::StatusRequest().SerializeAsString());
  }

  void OnReply(Rank& rank, const std::string& frame) {
    wire::JobStatus job;
    const bool understood = !frame.empty() && job.ParseFromString(frame);
    const Stage stage = std::exchange(rank.stage, Stage::kDone);
    if (understood && stage != Stage::kGreeting) {
      snapshot_.jobs[job.job()] = job;
    } else if (understood && surveyed_.insert(job.job()).second) {
      wire::StatusRequest request;
      request.set_survey(true);
      request.set_depth(history_);
      rank.connection->Send(request.SerializeAsString());
      rank.stage = Stage::kSurveying;
      reactor_.After(std::chrono::milliseconds(job.longest_survey_ms()) + kReplyWithin,
                     [this, &rank] {
                       if (rank.stage == Stage::kSurveying) rank.stage = Stage::kLate;
                       StopIfDone();
                     });
    }
    StopIfDone();
  }

  void StopIfDone() {
    for (const Rank& rank : ranks_) {
      if (rank.stage == Stage::kSurveying ||
          (rank.stage == Stage::kGreeting && awaiting_greetings_))
        return;
    }
    reactor_.Stop();
  }

  const uint32_t history_;
  transport::Reactor reactor_;
  std::list<Rank> ranks_;
  std::set<uint64_t> surveyed_;
  Snapshot snapshot_;
  bool awaiting_greetings_ = true;
};

}  // namespace

absl::StatusOr<int> ShowStatus(const StatusOptions& options) {
  while (true) {
    HCCLX_ASSIGN_OR_RETURN(const std::set<std::string> names, FindRanks(options.pid));
    const Snapshot snapshot = StatusCollector(options.history).Run(names);
    if (options.watch && !options.json)
      std::cout << (isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n");
    std::cout << (options.json ? AsJson(snapshot) : AsText(snapshot)) << std::flush;
    if (!options.watch || !std::cout) return 0;
    std::this_thread::sleep_for(kWatchEvery);
  }
}

}  // namespace hcclx
