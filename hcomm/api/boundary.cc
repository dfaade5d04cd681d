#include "hcomm/api/boundary.h"

#include <mutex>
#include <new>
#include <utility>

#include "base/lifetime.h"
#include "hcomm/api/error_report.h"

namespace hcclx::api {
namespace {

struct RecentError {
  std::string pending;
  std::string taken;
};

struct SharedError {
  std::mutex mutex;
  bool in_use = false;
  std::string pending;

  std::string& Pending() { return in_use ? pending : PerThread<RecentError>().pending; }
};

}  // namespace

void RememberError(const char* function, const absl::Status& status) {
  SetRecentError(absl::StrCat(function, ": ", status.message()));
}

void OnError(const char* function, const absl::Status& status) noexcept {
  try {
    RememberError(function, status);
    ReportError(function, status);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // With no memory for the text, the caller still gets the code.
  }
}

const char* TakeRecentError() {
  SharedError& shared = ProcessWide<SharedError>();
  const std::lock_guard lock(shared.mutex);
  std::string& taken = PerThread<RecentError>().taken;
  taken = std::exchange(shared.Pending(), {});
  return taken.empty() ? nullptr : taken.c_str();
}

void SetRecentError(std::string text) {
  SharedError& shared = ProcessWide<SharedError>();
  const std::lock_guard lock(shared.mutex);
  shared.Pending() = std::move(text);
}

std::string PeekRecentError() {
  SharedError& shared = ProcessWide<SharedError>();
  const std::lock_guard lock(shared.mutex);
  return shared.Pending();
}

void ShareRecentError(bool shared) {
  SharedError& error = ProcessWide<SharedError>();
  const std::lock_guard lock(error.mutex);
  error.in_use = shared;
}

absl::Status FromException(const std::exception& exception) {
  if (dynamic_cast<const std::bad_alloc*>(&exception) != nullptr) {
    return Error(HCCL_E_OOM, "out of host memory", LimitHint(ENOMEM));
  }
  return Error(HCCL_E_INTERNAL, exception.what());
}

}  // namespace hcclx::api
