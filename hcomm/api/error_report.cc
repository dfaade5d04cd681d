#include "hcomm/api/boundary.h"

#include <algorithm>
#include <fstream>
#include <initializer_list>
#include <map>
#include <mutex>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/lifetime.h"
#include "base/log.h"
#include "base/variable.h"
#include "hcomm/context/context.h"
#include "hcomm/health/process_registry.h"

namespace hcclx::api {
namespace {

// Answers that correct programs expect.
bool IsExpected(absl::string_view function, const absl::Status& status) {
  switch (AclCodeOf(status)) {
    case ACL_ERROR_REPEAT_INITIALIZE:
    case ACL_ERROR_REPEAT_FINALIZE:
    case ACL_ERROR_RT_STREAM_SYNC_TIMEOUT:
    case ACL_ERROR_RT_EVENT_SYNC_TIMEOUT:
    case ACL_ERROR_RT_REPORT_TIMEOUT:
      return true;
    case ACL_ERROR_RT_CONTEXT_NULL:
      return function == "aclrtGetDevice" || function == "aclrtGetCurrentContext";
    case ACL_ERROR_RT_TASK_TIMEOUT:
      return function == "HcclxHostBarrier" || function == "HcclxDrainDevice";
    default:
      return false;
  }
}

// Whether the name begins with one of `stems`, after Hcclx, Hccl or Hcom.
bool IsOneOf(absl::string_view function, std::initializer_list<absl::string_view> stems) {
  for (const char* prefix : {"Hcclx", "Hccl", "Hcom"}) absl::ConsumePrefix(&function, prefix);
  return std::ranges::any_of(
      stems, [&](absl::string_view stem) { return absl::StartsWith(function, stem); });
}

// The log drops a repeated line. This bounds a loop whose line differs each time.
class LogBudget {
 public:
  void Write(absl::string_view function, absl::string_view cause) {
    constexpr int kLinesPerMinute = 20;
    const std::lock_guard lock(mutex_);
    Window& window = windows_[std::string(function)];
    if (Clock::now() >= window.end) window = {After(std::chrono::minutes(1))};
    if (window.lines == kLinesPerMinute) return;
    if (WriteLog(LogLevel::kError, absl::StrCat(function, ": ", cause)) &&
        ++window.lines == kLinesPerMinute) {
      Log(LogLevel::kAlways, "warning: ", function,
          " keeps failing; its errors are not logged for up to a minute");
    }
  }

 private:
  struct Window {
    Deadline end;
    int lines = 0;
  };

  std::mutex mutex_;
  std::map<std::string, Window> windows_;
};

}  // namespace

void ReportError(absl::string_view function, const absl::Status& status) {
  if (IsExpected(function, status)) return;
  if (LogEnabled(LogLevel::kError)) ProcessWide<LogBudget>().Write(function, status.message());

  if (IsOneOf(function,
              {"All", "Barrier", "BatchSendRecv", "Broadcast", "CreateGroup", "CreateSubComm",
               "GroupEnd", "Receive", "Recv", "Reduce", "Scatter", "Send"})) {
    const context::ThreadBinding& binding = context::ThisThreadsBinding();
    ProcessWide<health::ProcessRegistry>().SetRefusal(
        binding.context ? binding.context->physical_device : -1,
        absl::StrCat(function, " was refused: ", status.message()));
  }

  const HcclResult code = HcclCodeOf(status);
  if (IsOneOf(function, {"CommInit", "Init"}) &&
      (code == HCCL_E_TIMEOUT || code == HCCL_E_REMOTE)) {
    if (const Variable file("HCCLX_STARTUP_ERROR_FILE"); file) {
      const StdioGuard guard;
      std::ofstream(file.text()) << Printable(status.message());
    }
  }
}

}  // namespace hcclx::api
