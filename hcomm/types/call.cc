#include "hcomm/types/call.h"

#include <map>
#include <mutex>

#include "base/hash.h"
#include "base/lifetime.h"
#include "base/text.h"
#include "hcomm/types/data_type.h"

namespace hcclx::inline types {
namespace {

struct Labels {
  std::mutex mutex;
  std::map<uint32_t, std::string> texts;
};

std::string DescribeArguments(const Call& call) {
  using enum Operation;
  const transport::Signature& signature = call.signature;
  const Operation operation = call.operation();
  const std::string type = NameOf(static_cast<HcclDataType>(signature.type));
  if (operation == kSendRecv) {
    return absl::StrCat(call.receives ? "receive from rank " : "send to rank ", call.peer, " (",
                        uint64_t{signature.count}, " ", type,
                        signature.root == 0 ? "" : absl::StrCat(", tag ", signature.root), ")");
  }
  std::string text = absl::StrCat(call.traits().name, " ", signature.sequence);
  if (operation == kBarrier) return text;
  if (call.skipped()) return text + " (0 elements)";
  if (operation == kAllToAllV) return absl::StrCat(text, " (", type, ")");
  absl::StrAppend(&text, " (", uint64_t{signature.count}, " ", type,
                  call.traits().Has(kUneven) ? " in all" : "");
  if (call.traits().Has(kReduces)) {
    absl::StrAppend(&text, ", ", NameOf(static_cast<HcclReduceOp>(signature.reduction)));
  }
  if (call.traits().Has(kRooted)) absl::StrAppend(&text, ", root ", signature.root);
  return text + ")";
}

}  // namespace

uint32_t HashLabel(const std::string& text) {
  constexpr size_t kMostKept = 4096;
  if (text.empty()) return 0;
  const auto label = static_cast<uint32_t>(StableHash(text) % 0xffffff + 1);
  Labels& labels = ProcessWide<Labels>();
  const std::lock_guard lock(labels.mutex);
  if (labels.texts.size() < kMostKept) labels.texts.try_emplace(label, text);
  return label;
}

std::string LabelText(uint32_t label) {
  Labels& labels = ProcessWide<Labels>();
  const std::lock_guard lock(labels.mutex);
  const auto found = labels.texts.find(label);
  return found == labels.texts.end() ? "" : found->second;
}

std::string Describe(const Call& call) {
  if (call.label == 0) return DescribeArguments(call);
  const std::string text = LabelText(call.label);
  return absl::StrCat(DescribeArguments(call),
                      text.empty() ? " with another label" : " labelled " + Quoted(text));
}

}  // namespace hcclx::inline types
