#include "hcomm/config/json.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <optional>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "base/fd.h"
#include "base/text.h"

namespace hcclx::config {
namespace {

using nlohmann::json;

absl::Status TooLarge() {
  return Error(HCCL_E_INTERNAL, "larger than the limit of ", JsonDocument::kMaxBytes >> 20, " MiB");
}

absl::Status Unreadable() {
  return Error(HCCL_E_INTERNAL, "cannot be read: ", std::generic_category().message(errno));
}

// Such as ".server_list[1]".
std::optional<std::string> FindPath(const json& from, const json* to) {
  if (&from == to) return "";
  if (!from.is_structured()) return std::nullopt;
  for (const auto& item : from.items()) {
    if (const auto rest = FindPath(item.value(), to)) {
      return from.is_object() ? absl::StrCat(".", item.key(), *rest)
                              : absl::StrCat("[", item.key(), "]", *rest);
    }
  }
  return std::nullopt;
}

// json::parse would do, but its filter takes quadratic time on a list of objects and cannot stop.
class Builder final : public nlohmann::json_sax<json> {
 public:
  Builder(json& root, absl::string_view text, std::span<const absl::string_view> keys)
      : root_(root), text_(text), keys_(keys) {}

  const absl::Status& fault() const { return fault_; }

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value ? "true" : "false"); }
  bool number_integer(int64_t value) override { return Add(absl::StrCat(value)); }
  bool number_unsigned(uint64_t value) override { return Add(absl::StrCat(value)); }
  bool number_float(double /*value*/, const std::string& text) override { return Add(text); }
  bool string(std::string& text) override { return Add(std::move(text)); }
  bool binary(binary_t& /*unused*/) override { return false; }
  bool start_object(size_t /*size*/) override { return Add(json::value_t::object); }
  bool start_array(size_t /*size*/) override { return Add(json::value_t::array); }
  bool end_array() override { return end_object(); }

  bool end_object() override {
    open_.pop_back();
    return true;
  }

  bool key(std::string& key) override {
    key_ = std::move(key);
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    const absl::string_view before = text_.substr(0, position - 1);
    // The library's text is "[id] parse error at PLACE: syntax error while parsing WHAT - CAUSE".
    absl::string_view cause = error.what();
    if (const size_t dash = cause.find(" - "); dash != cause.npos) cause.remove_prefix(dash + 3);
    cause = cause.substr(0, std::min<size_t>(cause.find("; last read"), 120));
    return Fail(Error(HCCL_E_INTERNAL, "malformed JSON at line ",
                      std::ranges::count(before, '\n') + 1, ", column ",
                      before.size() - before.rfind('\n'), ": ", Printable(cause),
                      " (the text must be UTF-8, with no comments or trailing commas)"));
  }

 private:
  bool Fail(absl::Status fault) {
    fault_ = std::move(fault);
    return false;
  }

  bool FailAt(const json& place, absl::string_view why) {
    return Fail(Error(HCCL_E_PARA, JsonValue(&root_, &place).Path(), why));
  }

  bool Add(json value) {
    const bool opens = value.is_structured();
    json* place = nullptr;
    if (open_.empty()) {
      place = &(root_ = std::move(value));
    } else if (json* parent = open_.back(); parent != nullptr && parent->is_array()) {
      if (parent->size() == JsonDocument::kMaxItems) {
        return FailAt(*parent, absl::StrCat(" has more items than the limit of ", parent->size()));
      }
      place = &parent->emplace_back(std::move(value));
    } else if (parent != nullptr && std::ranges::count(keys_, absl::string_view(key_)) > 0) {
      const auto [member, added] = parent->emplace(key_, value);
      if (!added && (!value.is_string() || *member != value)) {
        return FailAt(*member, " is given twice; keep one");
      }
      place = &*member;
    }
    if (place != nullptr && ++kept_ > JsonDocument::kMaxValues) {
      return Fail(Error(HCCL_E_INTERNAL, "has more values than the limit of ", kept_ - 1));
    }
    if (opens) open_.push_back(place);
    return open_.size() <= JsonDocument::kMaxDepth ||
           Fail(Error(HCCL_E_INTERNAL, "nested deeper than the limit of ", open_.size() - 1,
                      " levels"));
  }

  json& root_;
  absl::string_view text_;
  std::span<const absl::string_view> keys_;
  std::vector<json*> open_;  // Null for one that is not kept.
  std::string key_;
  size_t kept_ = 0;
  absl::Status fault_;
};

}  // namespace

absl::StatusOr<JsonDocument> JsonDocument::Parse(absl::string_view text,
                                                 std::span<const absl::string_view> keys) {
  if (text.size() > kMaxBytes) return TooLarge();
  const auto root = std::make_shared<json>();
  Builder builder(*root, text, keys);
  if (!json::sax_parse(text.begin(), text.end(), &builder)) return builder.fault();
  JsonDocument document;
  document.root_ = root;
  return document;
}

JsonValue JsonDocument::root() const { return {root_.get(), root_.get()}; }

JsonValue JsonValue::operator[](absl::string_view key) const {
  if (!*this) return *this;
  const auto member = value_->find(std::string(key));
  if (member == value_->end() || member->is_null()) return {root_, value_, key};
  return {root_, &*member};
}

bool JsonValue::IsObject() const { return *this && value_->is_object(); }

absl::string_view JsonValue::text() const {
  if (!*this || !value_->is_string()) return "";
  return absl::StripAsciiWhitespace(value_->get_ref<const std::string&>());
}

absl::StatusOr<absl::string_view> JsonValue::Text() const {
  if (!*this || !value_->is_string()) return Invalid(" but must be a string");
  return text();
}

absl::StatusOr<uint32_t> JsonValue::Unsigned(uint32_t low, uint32_t high) const {
  // Tools that hold every number as a float write 3 as 3.0.
  if (const auto value = ParseUnsigned(absl::StripSuffix(text(), ".0"), low, high)) {
    return static_cast<uint32_t>(*value);
  }
  return Invalid(" but must be a whole number from ", low, " to ", high);
}

absl::StatusOr<std::vector<JsonValue>> JsonValue::Items() const {
  if (!*this || !value_->is_array()) return Invalid(" but must be a list");
  std::vector<JsonValue> items;
  items.reserve(value_->size());
  for (const json& item : *value_) items.emplace_back(root_, &item);
  return items;
}

absl::StatusOr<std::vector<JsonValue>> JsonValue::Objects() const {
  HCCLX_ASSIGN_OR_RETURN(std::vector<JsonValue> items, Items());
  for (const JsonValue& item : items) {
    if (!item.IsObject()) return item.Invalid(" but must be an object");
  }
  return items;
}

std::string JsonValue::Path() const {
  std::string path = FindPath(*root_, value_).value_or("");
  if (!*this) absl::StrAppend(&path, ".", absent_key_);
  return path.empty() ? "the top level" : std::string(absl::StripPrefix(path, "."));
}

std::string JsonValue::Describe() const {
  std::string what = "null";
  if (value_->is_string()) what = Quoted(text());
  if (value_->is_object()) what = "an object";
  if (value_->is_array()) what = value_->empty() ? "an empty list" : "a list";
  return absl::StrCat(Path(), " is ", *this ? what : "missing");
}

absl::StatusOr<std::string> ReadSmallFile(const std::string& path) {
  // Without O_NONBLOCK, opening a FIFO that nobody writes would wait for ever.
  const StdioGuard guard;
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return Unreadable();
  const absl::Cleanup closer = [file] { close(file); };
  struct stat facts {};
  if (fcntl(file, F_SETFL, 0) != 0 || fstat(file, &facts) != 0) return Unreadable();
  if (static_cast<size_t>(facts.st_size) > JsonDocument::kMaxBytes) return TooLarge();
  std::string text;
  text.reserve(facts.st_size);
  while (text.size() <= JsonDocument::kMaxBytes) {
    char block[16384];
    const ssize_t got = read(file, block, sizeof(block));
    if (got == 0) return text;
    if (got < 0 && errno != EINTR) return Unreadable();
    if (got > 0) text.append(block, got);
  }
  return TooLarge();
}

}  // namespace hcclx::config
