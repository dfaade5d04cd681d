// Reading and quoting the text that users give us.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/string_view.h"

namespace hcclx::inline base {

// Plain digits whose value lies in [low, high]: no sign, space or exponent.
std::optional<uint64_t> ParseUnsigned(absl::string_view text, uint64_t low, uint64_t high);

// "N" or "FIRST-LAST" within [low, high]. The numbers may have spaces around them.
std::optional<std::pair<uint64_t, uint64_t>> ParseRange(absl::string_view text, uint64_t low,
                                                        uint64_t high);

// 1, true, on or yes; or 0, false, off or no. In any case.
std::optional<bool> ParseSwitch(absl::string_view text);

// An IPv4 or IPv6 literal as inet_ntop writes it, with any %zone kept. Resolves nothing.
std::optional<std::string> CanonicalIp(absl::string_view text);

bool IsLoopback(absl::string_view canonical_ip);

// Whether a resolver would take `text` for a name. It reads "1" and "10.1" as addresses.
bool IsHostName(absl::string_view text);

// With control characters escaped, so that it can neither end a line nor drive a terminal.
std::string Printable(absl::string_view text);

// Printable, in double quotes, and cut short if it would swamp a message.
std::string Quoted(absl::string_view text);

// 16 hex digits that are the same on every machine and in every release. Not cryptographic.
std::string Fingerprint(absl::string_view text);

}  // namespace hcclx::inline base
