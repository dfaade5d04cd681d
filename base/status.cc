#include "base/status.h"

#include <sys/resource.h>

#include <cerrno>
#include <optional>
#include <string>
#include <system_error>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"

namespace hcclx::inline base {
namespace {

constexpr char kHcclCode[] = "hccl";
constexpr char kAclCode[] = "acl";

absl::Status WithCode(const char* kind, int code, absl::string_view message) {
  absl::Status status = absl::UnknownError(message);
  status.SetPayload(kind, absl::Cord(absl::StrCat(code)));
  return status;
}

std::optional<int> CodeOf(const absl::Status& status, const char* kind) {
  const auto payload = status.GetPayload(kind);
  int code = 0;
  if (payload && absl::SimpleAtoi(std::string(*payload), &code)) return code;
  return std::nullopt;
}

}  // namespace

absl::Status MakeHcclError(HcclResult code, absl::string_view message) {
  return WithCode(kHcclCode, code, message);
}

absl::Status MakeAclError(aclError code, absl::string_view message) {
  return WithCode(kAclCode, code, message);
}

std::string LimitHint(int cause) {
  rlimit limit{};
  if (cause == ENFILE) return "; raise the system's fs.file-max";
  if (cause == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    return absl::StrCat("; raise ulimit -n, which is ", limit.rlim_cur);
  }
  if (cause == ENOMEM && getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    return absl::StrCat("; raise ulimit -v, which is ", limit.rlim_cur >> 10);
  }
  return "";
}

absl::Status SystemError(absl::string_view what, int cause) {
  return Error(cause == ENOMEM || cause == ENOSPC ? HCCL_E_OOM : HCCL_E_SYSCALL, what, ": ",
               std::generic_category().message(cause), LimitHint(cause));
}

HcclResult HcclCodeOf(const absl::Status& status) {
  if (status.ok()) return HCCL_SUCCESS;
  if (const auto code = CodeOf(status, kHcclCode)) return static_cast<HcclResult>(*code);
  const auto code = CodeOf(status, kAclCode);
  if (!code) return HCCL_E_INTERNAL;
  return *code == ACL_ERROR_RT_MEMORY_ALLOCATION ? HCCL_E_OOM : HCCL_E_RUNTIME;
}

aclError AclCodeOf(const absl::Status& status) {
  if (status.ok()) return ACL_SUCCESS;
  if (const auto code = CodeOf(status, kAclCode)) return *code;
  switch (HcclCodeOf(status)) {
    case HCCL_E_PARA:
    case HCCL_E_PTR:
      return ACL_ERROR_RT_PARAM_INVALID;
    case HCCL_E_TIMEOUT:
      return ACL_ERROR_RT_TASK_TIMEOUT;
    case HCCL_E_OOM:
    case HCCL_E_MEMORY:
      return ACL_ERROR_RT_MEMORY_ALLOCATION;
    case HCCL_E_NOT_SUPPORT:
      return ACL_ERROR_RT_FEATURE_NOT_SUPPORT;
    default:
      return ACL_ERROR_RT_INTERNAL_ERROR;
  }
}

}  // namespace hcclx::inline base
