#include "base/log.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/lifetime.h"
#include "base/text.h"
#include "base/variable.h"

namespace hcclx::inline base {
namespace {

constexpr int kOff = 4;

std::optional<int> ParseLevel(absl::string_view text) {
  constexpr std::pair<absl::string_view, int> kNames[] = {
      {"debug", 0}, {"info", 1},   {"warning", 2}, {"warn", 2},
      {"error", 3}, {"off", kOff}, {"none", kOff}, {"null", kOff}};
  for (const auto& [name, level] : kNames) {
    if (text == name) return level;
  }
  return ParseUnsigned(text, 0, kOff);
}

struct Threshold {
  Threshold() {
    if (const Variable global("ASCEND_GLOBAL_LOG_LEVEL"); global) Take(global, global.Normalized());
    const Variable modules("ASCEND_MODULE_LOG_LEVEL");
    const std::string list = modules.Normalized();
    for (absl::string_view item : absl::StrSplit(list, absl::ByAnyChar(":,;"))) {
      if (absl::ConsumePrefix(&item, "hccl=")) Take(modules, item);
    }
  }

  void Take(const Variable& variable, absl::string_view text) {
    if (const auto parsed = ParseLevel(text)) {
      level = *parsed;
    } else {
      problem = absl::StrCat(variable.name(), " is ", Quoted(variable.text()),
                             " and is ignored: a level is 0 (debug), 1 (info), 2 (warning), "
                             "3 (error) or 4 (off)");
    }
  }

  int level = static_cast<int>(LogLevel::kError);
  std::string problem;
};

// Whether `outer` passes `inner` on, as in "HcomSend: INNER" or "LoadTask: INNER (code 1)".
bool Repeats(absl::string_view outer, absl::string_view inner) {
  return absl::EndsWith(outer, absl::StrCat(": ", inner)) ||
         absl::StrContains(outer, absl::StrCat(": ", inner, " ("));
}

class RecentLines {
 public:
  // False if it says nothing new.
  bool Add(absl::string_view line) {
    constexpr size_t kKept = 256;
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find_if(lines_, [&](const std::string& earlier) {
      return earlier == line || Repeats(line, earlier) || Repeats(earlier, line);
    });
    if (found != lines_.end()) {
      std::rotate(lines_.begin(), found, found + 1);
      return false;
    }
    lines_.emplace_front(line);
    if (lines_.size() > kKept) lines_.pop_back();
    return true;
  }

 private:
  std::mutex mutex_;
  std::deque<std::string> lines_;  // The one last seen comes first.
};

}  // namespace

bool LogEnabled(LogLevel level) {
  return std::min(static_cast<int>(level), kOff - 1) >= ProcessWide<Threshold>().level;
}

bool WriteLog(LogLevel level, absl::string_view line) {
  constexpr const char* kLabels[] = {"debug: ", "info: ", "warning: ", "error: ", ""};
  if (level == LogLevel::kError && !ProcessWide<RecentLines>().Add(line)) return false;
  const std::string text = absl::StrCat("hcclx[", getpid(), "] ", kLabels[static_cast<int>(level)],
                                        Printable(line), "\n");
  const int callers_errno = errno;
  while (write(STDERR_FILENO, text.data(), text.size()) < 0 && errno == EINTR) {
  }
  errno = callers_errno;
  return true;
}

void WarnOnce(absl::string_view line) {
  if (ProcessWide<RecentLines>().Add(line)) Log(LogLevel::kAlways, "warning: ", line);
}

void WarnOfBadLogLevel() {
  if (const std::string& problem = ProcessWide<Threshold>().problem; !problem.empty()) {
    WarnOnce(problem);
  }
}

}  // namespace hcclx::inline base
