#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace hcclx {

using Json = nlohmann::ordered_json;

// One line unless `indent` is given. Bytes that are not UTF-8 become U+FFFD.
std::string ToText(const Json& json, int indent = -1);

// Null if it is empty.
Json StringOrNull(const std::string& text);

double ThreeDecimals(double value);
double SixDigits(double value);

}  // namespace hcclx
