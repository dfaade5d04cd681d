#include "base/text.h"

#include <arpa/inet.h>

#include <algorithm>
#include <charconv>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/hash.h"

namespace hcclx::inline base {

std::optional<uint64_t> ParseUnsigned(absl::string_view text, uint64_t low, uint64_t high) {
  uint64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < low || value > high) return std::nullopt;
  return value;
}

std::optional<std::pair<uint64_t, uint64_t>> ParseRange(absl::string_view text, uint64_t low,
                                                        uint64_t high) {
  const auto parse = [&](absl::string_view number) {
    return ParseUnsigned(absl::StripAsciiWhitespace(number), low, high);
  };
  const size_t dash = text.find('-');
  const auto first = parse(text.substr(0, dash));
  const auto last = dash == text.npos ? first : parse(text.substr(dash + 1));
  if (!first || !last || *first > *last) return std::nullopt;
  return std::pair(*first, *last);
}

std::optional<bool> ParseSwitch(absl::string_view text) {
  if (absl::EqualsIgnoreCase(text, "on")) return true;
  if (absl::EqualsIgnoreCase(text, "off")) return false;
  if (bool value = false; absl::SimpleAtob(text, &value)) return value;
  return std::nullopt;
}

std::optional<std::string> CanonicalIp(absl::string_view text) {
  if (absl::StrContains(text, '\0')) return std::nullopt;
  const int family = absl::StrContains(text, ':') ? AF_INET6 : AF_INET;
  const std::string bare(family == AF_INET6 ? text.substr(0, text.find('%')) : text);
  in6_addr binary{};
  if (inet_pton(family, bare.c_str(), &binary) != 1) return std::nullopt;
  char canonical[INET6_ADDRSTRLEN] = {};
  inet_ntop(family, &binary, canonical, sizeof(canonical));
  return absl::StrCat(canonical, text.substr(bare.size()));
}

bool IsLoopback(absl::string_view canonical_ip) {
  return absl::StartsWith(canonical_ip, "127.") || canonical_ip == "::1";
}

bool IsHostName(absl::string_view text) {
  constexpr size_t kLongest = 253;
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '-' || c == '.' || c == '_';
  };
  in_addr unused{};
  return text.size() <= kLongest && std::all_of(text.begin(), text.end(), allowed) &&
         std::any_of(text.begin(), text.end(), absl::ascii_isalpha) &&
         inet_aton(std::string(text).c_str(), &unused) == 0;
}

std::string Printable(absl::string_view text) {
  std::string printable;
  for (const char& c : text) {
    if (absl::ascii_iscntrl(c)) {
      printable += absl::CHexEscape({&c, 1});
    } else {
      printable += c;
    }
  }
  return printable;
}

std::string Quoted(absl::string_view text) {
  size_t kept = std::min<size_t>(text.size(), 100);
  while (kept > 0 && kept < text.size() && (text[kept] & 0xC0) == 0x80) --kept;  // Whole UTF-8.
  return absl::StrCat("\"", Printable(text.substr(0, kept)), kept < text.size() ? "...\"" : "\"");
}

std::string Fingerprint(absl::string_view text) {
  return absl::StrCat(absl::Hex(StableHash({text.data(), text.size()}), absl::kZeroPad16));
}

}  // namespace hcclx::inline base
