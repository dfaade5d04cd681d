#pragma once

#include <random>
#include <span>
#include <string>

#include "base/status.h"
#include "gtest/gtest.h"

namespace hcclx::bootstrap {

inline testing::AssertionResult Fails(const absl::Status& status, HcclResult code,
                                      absl::string_view words) {
  if (HcclCodeOf(status) == code && status.message().find(words) != absl::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << absl::StrCat("expected code ", code, " and '", words, "' but got ", HcclCodeOf(status),
                         " and '", status.message(), "'");
}

// Up to three edits, some of which put in one of `words`.
inline std::string Mutate(std::string text, std::span<const std::string> words,
                          std::mt19937& random) {
  for (int edits = 1 + random() % 3; edits > 0; --edits) {
    const size_t at = random() % (text.size() + 1);
    const size_t length = random() % 12;
    switch (random() % 4) {
      case 0:
        text.erase(at, length);
        break;
      case 1:
        text.replace(at, 1, 1, static_cast<char>(random()));
        break;
      case 2:
        text.insert(at, text.substr(random() % (text.size() + 1), length * length));
        break;
      default:
        text.replace(at, length / 2, words[random() % words.size()]);
    }
  }
  return text;
}

}  // namespace hcclx::bootstrap
