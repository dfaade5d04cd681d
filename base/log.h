#pragma once

#include "absl/strings/str_cat.h"

namespace hcclx::inline base {

// The scale of ASCEND_GLOBAL_LOG_LEVEL. kAlways is for lines that users asked for by another
// setting, or must see by default; only level 4 silences it.
enum class LogLevel { kDebug, kInfo, kWarning, kError, kAlways };

bool LogEnabled(LogLevel level);

// Writes one line to stderr in one call, with control characters escaped. An error that this
// process has logged already, even under another function's name, is dropped and gives false.
bool WriteLog(LogLevel level, absl::string_view line);

// At the default level.
void WarnOnce(absl::string_view line);

void WarnOfBadLogLevel();

template <typename... Parts>
void Log(LogLevel level, const Parts&... parts) {
  if (LogEnabled(level)) WriteLog(level, absl::StrCat(parts...));
}

}  // namespace hcclx::inline base
