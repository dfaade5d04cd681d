#include "tools/hcclx/json_output.h"

#include <cstdlib>

#include "absl/strings/str_format.h"

namespace hcclx {

std::string ToText(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json StringOrNull(const std::string& text) { return text.empty() ? Json() : Json(text); }

double ThreeDecimals(double value) {
  return std::strtod(absl::StrFormat("%.3f", value).c_str(), nullptr);
}

double SixDigits(double value) {
  return std::strtod(absl::StrFormat("%g", value).c_str(), nullptr);
}

}  // namespace hcclx
