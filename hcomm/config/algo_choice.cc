#include "hcomm/config/algo_choice.h"

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/log.h"
#include "base/text.h"

namespace hcclx::config {
namespace {

template <typename Meaning>
struct Word {
  absl::string_view text;
  Meaning meaning;
};

constexpr Word<Family> kAlgorithms[] = {
    {"NA", Family::kAuto},       {"null", Family::kAuto},       {"ring", Family::kRing},
    {"pipeline", Family::kRing}, {"AHC", Family::kRing},        {"AHC_BROKE", Family::kRing},
    {"fullmesh", Family::kMesh}, {"pairwise", Family::kMesh},   {"H-D_R", Family::kDoubling},
    {"NHR", Family::kDoubling},  {"NHR_V1", Family::kDoubling}, {"NB", Family::kDoubling}};

constexpr auto kExactNames = [] {
  std::array<Word<Algorithm>, std::size(kAlgorithmNames) + 1> words;
  for (size_t index = 0; index + 1 < words.size(); ++index) {
    words[index] = {kAlgorithmNames[index], static_cast<Algorithm>(index)};
  }
  words.back() = {NameOf(Collective::kAllReduce, Algorithm::kMesh), Algorithm::kMesh};
  return words;
}();

// Null: the word is valid, but there is nothing to choose.
constexpr Word<Family Families::*> kLevels[] = {{"level0", &Families::inner},
                                                {"level1", &Families::outer},
                                                {"level2", nullptr},
                                                {"level3", nullptr}};
constexpr Word<std::optional<Collective>> kOperations[] = {
    {"allreduce", Collective::kAllReduce},
    {"allgather", Collective::kAllGather},
    {"reducescatter", Collective::kReduceScatter},
    {"broadcast", Collective::kBroadcast},
    {"reduce", Collective::kReduce},
    {"scatter"},
    {"alltoall"},
    {"gather"},
    {"send"},
    {"receive"},
    {"sendrecv"}};

using Pair = std::pair<absl::string_view, absl::string_view>;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return Error(HCCL_E_PARA, "HCCL_ALGO: ", parts...);
}

absl::StatusOr<size_t> IndexOf(const auto& words, absl::string_view text, absl::string_view kind) {
  const auto* found = std::ranges::find_if(
      words, [&](const auto& word) { return absl::EqualsIgnoreCase(word.text, text); });
  if (found != std::end(words)) return found - std::begin(words);
  const auto spell = [](std::string* out, const auto& word) { absl::StrAppend(out, word.text); };
  return Invalid(Quoted(text), " is not ", kind, "; use one of ",
                 absl::StrJoin(words, ", ", spell));
}

// `operation` is empty if the levels are for all of them.
absl::StatusOr<Families> ParseLevels(absl::string_view text, absl::string_view operation,
                                     bool selectable) {
  constexpr const char* kFamilyNames[] = {"the automatic choice", "ring", "mesh", "doubling"};
  Families families;
  if (absl::StartsWithIgnoreCase(text, "exact:")) {
    text.remove_prefix(text.find(':') + 1);
    HCCLX_ASSIGN_OR_RETURN(const size_t index, IndexOf(kExactNames, text, "an algorithm of hcclx"));
    families.exact = kExactNames[index].meaning;
    return families;
  }
  std::array<bool, std::size(kLevels)> seen{};
  for (const absl::string_view item : absl::StrSplit(text, ';')) {
    if (!absl::StrContains(item, ':')) {
      return Invalid("expected LEVEL:ALGORITHM, such as level0:ring, but found ", Quoted(item));
    }
    const Pair words = absl::StrSplit(item, absl::MaxSplits(':', 1));
    HCCLX_ASSIGN_OR_RETURN(const size_t level, IndexOf(kLevels, words.first, "a level"));
    HCCLX_ASSIGN_OR_RETURN(const size_t algo, IndexOf(kAlgorithms, words.second, "an algorithm"));
    if (std::exchange(seen[level], true)) return Invalid(words.first, " is given twice");
    if (!operation.empty() && absl::EqualsIgnoreCase(item, "level0:null")) {
      return Invalid("level0:null cannot be set for one operation; use level0:NA");
    }
    const auto field = selectable ? kLevels[level].meaning : nullptr;
    const Family family = field != nullptr ? kAlgorithms[algo].meaning : Family::kAuto;
    if (field != nullptr) families.*field = family;
    Log(LogLevel::kInfo, "HCCL_ALGO: ", operation, operation.empty() ? "" : "=", item, " uses ",
        kFamilyNames[static_cast<int>(family)]);
  }
  return families;
}

}  // namespace

absl::StatusOr<AlgoChoice> ParseAlgoChoice(absl::string_view text) {
  std::string dense(text);
  std::erase_if(dense, absl::ascii_isspace);
  if (dense.empty()) return AlgoChoice{};
  if (!absl::StrContains(dense, '=')) {
    HCCLX_ASSIGN_OR_RETURN(const Families all, ParseLevels(dense, "", true));
    return AlgoChoice{all, all, all, all, all};
  }
  AlgoChoice choice;
  for (const absl::string_view item : absl::StrSplit(dense, '/')) {
    const Pair sides = absl::StrSplit(item, absl::MaxSplits('=', 1));
    if (!absl::StrContains(item, '=') || absl::StrContains(sides.first, ':')) {
      return Invalid("expected OPERATION=LEVELS but found ", Quoted(item),
                     "; levels for all operations cannot be mixed with levels for one");
    }
    HCCLX_ASSIGN_OR_RETURN(const size_t index, IndexOf(kOperations, sides.first, "an operation"));
    const std::optional<Collective> collective = kOperations[index].meaning;
    HCCLX_ASSIGN_OR_RETURN(const Families families,
                           ParseLevels(sides.second, sides.first, collective.has_value()));
    if (collective) choice[static_cast<size_t>(*collective)] = families;
  }
  return choice;
}

}  // namespace hcclx::config
