#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "base/text.h"

namespace hcclx::inline base {

// An environment variable's value, without the spaces, CR or quotes that env files leave around it.
// Empty counts as unset.
class Variable {
 public:
  explicit Variable(const char* name);

  explicit operator bool() const { return !text_.empty(); }
  const char* name() const { return name_; }
  const std::string& text() const { return text_; }
  // In lower case, and with no spaces.
  std::string Normalized() const;

  template <typename... Parts>
  absl::Status MustBe(const Parts&... expected) const {
    return Error(HCCL_E_PARA, name_, " is ", *this ? Quoted(text_) : "not set", " but must be ",
                 expected...);
  }

  absl::StatusOr<uint64_t> Unsigned(uint64_t low, uint64_t high, absl::string_view unit = "") const;
  absl::StatusOr<bool> Switch(bool if_unset) const;

 private:
  const char* name_;
  std::string text_;
};

// Warns of each HCCLX_* variable that nothing reads, and suggests the nearest name.
void WarnOfUnknownVariables();

}  // namespace hcclx::inline base
