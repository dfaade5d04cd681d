// JSON that users wrote. Faults name the field and its value. Only json.cc parses the library's
// header.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <vector>

#include "base/status.h"

namespace hcclx::config {

class JsonValue;

class JsonDocument {
 public:
  static constexpr size_t kMaxBytes = size_t{64} << 20;
  static constexpr size_t kMaxDepth = 64;
  static constexpr size_t kMaxItems = 65536;       // In a list that is kept.
  static constexpr size_t kMaxValues = 5'000'000;  // That are kept. It bounds the memory.

  // Keeps only the members named in `keys`, so that what a reader ignores costs no memory. Text
  // that is not JSON is HCCL_E_INTERNAL, as in HCCL.
  static absl::StatusOr<JsonDocument> Parse(absl::string_view text,
                                            std::span<const absl::string_view> keys);

  JsonValue root() const;

 private:
  // Numbers and booleans are strings here, as they were spelt.
  std::shared_ptr<const nlohmann::json> root_;
};

// A place in a document, which must outlive it. It may be a member that is absent or null; reading
// one gives HCCL_E_NOT_FOUND, and any other fault is HCCL_E_PARA.
class JsonValue {
 public:
  JsonValue(const nlohmann::json* root, const nlohmann::json* value,
            absl::string_view absent_key = {})
      : root_(root), value_(value), absent_key_(absent_key) {}

  explicit operator bool() const { return absent_key_.empty(); }

  // `key` must be one that the document keeps.
  JsonValue operator[](absl::string_view key) const;

  // A string, number or boolean as it was spelt; empty for anything else.
  absl::string_view text() const;
  absl::StatusOr<absl::string_view> Text() const;
  // Quoted or not.
  absl::StatusOr<uint32_t> Unsigned(uint32_t low, uint32_t high) const;
  absl::StatusOr<std::vector<JsonValue>> Items() const;
  absl::StatusOr<std::vector<JsonValue>> Objects() const;
  bool IsObject() const;

  // Such as `server_list[1].server_id`. It takes time to find: call it for faults only.
  std::string Path() const;
  // Such as `server_list[1].server_id is "a"`.
  std::string Describe() const;

  template <typename... Parts>
  absl::Status Invalid(const Parts&... why) const {
    return Error(*this ? HCCL_E_PARA : HCCL_E_NOT_FOUND, Describe(), why...);
  }

 private:
  const nlohmann::json* root_;
  const nlohmann::json* value_;  // If absent, the object that lacks it.
  absl::string_view absent_key_;
};

// Refuses a file over JsonDocument::kMaxBytes. Faults are HCCL_E_INTERNAL and omit the path.
absl::StatusOr<std::string> ReadSmallFile(const std::string& path);

}  // namespace hcclx::config
