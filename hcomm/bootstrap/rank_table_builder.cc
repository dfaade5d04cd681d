#include "hcomm/bootstrap/rank_table_builder.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/text.h"

namespace hcclx::bootstrap {
namespace {

constexpr size_t kMaxWarnings = 20;

bool IsUnspecified(absl::string_view ip) { return ip == "0.0.0.0" || ip == "::"; }

}  // namespace

uint32_t RankTableBuilder::ServerIndex(absl::string_view id) {
  const auto [entry, added] = server_indexes_.try_emplace(std::string(id), table_.servers.size());
  if (added) table_.servers.push_back({.id = entry->first});
  return entry->second;
}

std::optional<uint32_t> RankTableBuilder::FindServer(absl::string_view id) const {
  const auto found = server_indexes_.find(std::string(id));
  return found == server_indexes_.end() ? std::nullopt : std::optional(found->second);
}

bool RankTableBuilder::OfferHostAddress(uint32_t server, const JsonValue& address,
                                        absl::string_view field) {
  if (!address) return true;
  const std::optional<std::string> ip = CanonicalIp(address.text());
  if (!ip) return address.Text().ok() && (address.text().empty() || address.text() == "reserve");
  RankTable::Server& target = table_.servers[server];
  if (target.host_ip.empty() && !IsUnspecified(*ip)) {
    target.host_ip = *ip;
    target.host_field = std::string(field);
  }
  return true;
}

absl::StatusOr<uint32_t> RankTableBuilder::ClaimDevice(uint32_t server,
                                                       const JsonValue& device_id) {
  HCCLX_ASSIGN_OR_RETURN(const uint32_t device, device_id.Unsigned(0, INT32_MAX));
  if (!devices_.insert(uint64_t{server} << 32 | device).second) {
    return device_id.Invalid(", a duplicate device_id on server ",
                             Quoted(table_.servers[server].id));
  }
  return device;
}

void RankTableBuilder::CheckDeviceAddress(const JsonValue& address) {
  for (const absl::string_view item : absl::StrSplit(address.text(), ',', absl::SkipWhitespace())) {
    const std::optional<std::string> ip = CanonicalIp(absl::StripAsciiWhitespace(item));
    if (!ip || IsUnspecified(*ip)) return Warn(address, ", which is no device's address");
    if (!device_addresses_.insert(*ip).second) return Warn(address, ", which is repeated");
  }
}

absl::Status RankTableBuilder::AddRank(RankTable::Rank rank, std::optional<JsonValue> rank_id) {
  if (entries_.size() == kMaxTableRanks) {
    return Error(HCCL_E_PARA, "more ranks than the limit of ", kMaxTableRanks);
  }
  entries_.push_back({std::move(rank), rank_id});
  return absl::OkStatus();
}

void RankTableBuilder::Warn(const JsonValue& value, absl::string_view why) {
  if (++warning_count_ <= kMaxWarnings) {
    table_.warnings.push_back(absl::StrCat(value.Describe(), why));
  }
}

absl::Status RankTableBuilder::PlaceRanks() {
  const auto size = static_cast<uint32_t>(entries_.size());
  if (size == 0) return Error(HCCL_E_PARA, "the table has no ranks");
  if (!entries_.front().rank_id) {
    std::ranges::sort(entries_, {}, [&](const Entry& entry) {
      return std::tie(table_.servers[entry.rank.server].id, entry.rank.device_id);
    });
    for (Entry& entry : entries_) table_.ranks.push_back(std::move(entry.rank));
    return absl::OkStatus();
  }
  table_.ranks.resize(size);
  std::vector<const JsonValue*> owners(size);
  for (Entry& entry : entries_) {
    const absl::StatusOr<uint32_t> id = entry.rank_id->Unsigned(0, size - 1);
    if (!id.ok()) {
      return Error(HcclCodeOf(id.status()), id.status().message(), ", as the table has ", size,
                   size == 1 ? " rank" : " ranks");
    }
    if (owners[*id] != nullptr) {
      return entry.rank_id->Invalid(", a duplicate of ", owners[*id]->Path());
    }
    owners[*id] = &*entry.rank_id;
    table_.ranks[*id] = std::move(entry.rank);
  }
  return absl::OkStatus();
}

// Afterwards nothing but the warnings depends on the order of the file.
void RankTableBuilder::OrderServers() {
  std::vector<RankTable::Server> ordered;
  std::vector<std::optional<uint32_t>> new_indexes(table_.servers.size());
  for (uint32_t id = 0; id < table_.ranks.size(); ++id) {
    uint32_t& server = table_.ranks[id].server;
    if (!new_indexes[server]) {
      new_indexes[server] = ordered.size();
      ordered.push_back(std::move(table_.servers[server]));
    }
    server = *new_indexes[server];
    ordered[server].ranks.push_back(id);
  }
  table_.servers = std::move(ordered);
}

absl::StatusOr<RankTable> RankTableBuilder::Finish(absl::string_view format) && {
  HCCLX_RETURN_IF_ERROR(PlaceRanks());
  OrderServers();
  table_.format = std::string(format);
  if (warning_count_ > kMaxWarnings) {
    table_.warnings.push_back(absl::StrCat("and ", warning_count_ - kMaxWarnings, " more"));
  }
  const RankTable::Server& first = table_.servers.front();
  const auto is_remote = [](const RankTable::Server& server) {
    return !server.host_ip.empty() && !IsLoopback(server.host_ip);
  };
  if (IsLoopback(first.host_ip) && std::ranges::any_of(table_.servers, is_remote)) {
    table_.warnings.push_back(
        absl::StrCat("rank 0's ", first.host_field, " is ", first.host_ip,
                     ", which other hosts cannot reach; set HCCLX_ROOT_ADDR"));
  }
  return std::move(table_);
}

}  // namespace hcclx::bootstrap
