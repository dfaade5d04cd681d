// Errors travel as absl::Status, carrying the code that the C interface will return.
#pragma once

#include <cerrno>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "acl/acl_base.h"
#include "hccl/hccl_types.h"

namespace hcclx::inline base {

absl::Status MakeHcclError(HcclResult code, absl::string_view message);
absl::Status MakeAclError(aclError code, absl::string_view message);

template <typename... Parts>
[[gnu::cold, gnu::noinline]] absl::Status Error(HcclResult code, const Parts&... parts) {
  return MakeHcclError(code, absl::StrCat(parts...));
}

template <typename... Parts>
[[gnu::cold, gnu::noinline]] absl::Status AclError(aclError code, const Parts&... parts) {
  return MakeAclError(code, absl::StrCat(parts...));
}

// A failed system call, described by errno, with the limit to raise if it ran into one.
absl::Status SystemError(absl::string_view what, int cause = errno);
// "; raise ulimit ..." for an errno that a limit can cause, and otherwise empty.
std::string LimitHint(int cause);

// Either kind of error maps to the nearest code of either interface.
HcclResult HcclCodeOf(const absl::Status& status);
aclError AclCodeOf(const absl::Status& status);

// Stores the value, or else returns the error.
template <typename Target, typename T>
absl::Status Assign(Target& target, absl::StatusOr<T> result) {
  if (!result.ok()) return result.status();
  target = *std::move(result);
  return absl::OkStatus();
}

}  // namespace hcclx::inline base

#define HCCLX_RETURN_IF_ERROR(expression)                                            \
  do {                                                                               \
    if (absl::Status hcclx_status = (expression); !hcclx_status.ok()) [[unlikely]] { \
      return hcclx_status;                                                           \
    }                                                                                \
  } while (false)

#define HCCLX_JOIN_INNER(a, b) a##b
#define HCCLX_JOIN(a, b) HCCLX_JOIN_INNER(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define HCCLX_ASSIGN_OR_RETURN(target, expression)        \
  auto HCCLX_JOIN(hcclx_result, __LINE__) = (expression); \
  if (!HCCLX_JOIN(hcclx_result, __LINE__).ok()) {         \
    return HCCLX_JOIN(hcclx_result, __LINE__).status();   \
  }                                                       \
  target = *std::move(HCCLX_JOIN(hcclx_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
