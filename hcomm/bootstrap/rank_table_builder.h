// What the readers of all rank table formats share: servers, rank ids and warnings.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "hcomm/bootstrap/rank_table.h"
#include "hcomm/config/json.h"

namespace hcclx::bootstrap {

using config::JsonValue;

class RankTableBuilder {
 public:
  // The server's index, which is new if the id is.
  uint32_t ServerIndex(absl::string_view id);
  std::optional<uint32_t> FindServer(absl::string_view id) const;
  RankTable::Server& server(uint32_t index) { return table_.servers[index]; }
  size_t server_count() const { return table_.servers.size(); }

  // Takes `address` as the server's unless it has one already. False if it is malformed.
  bool OfferHostAddress(uint32_t server, const JsonValue& address, absl::string_view field);

  // Reads `device_id`, refusing one that the server has already.
  absl::StatusOr<uint32_t> ClaimDevice(uint32_t server, const JsonValue& device_id);
  // Such an address is never used, so its faults are only warnings.
  void CheckDeviceAddress(const JsonValue& address);

  // Without a `rank_id` in any call, ranks follow server id and then device id.
  absl::Status AddRank(RankTable::Rank rank, std::optional<JsonValue> rank_id);

  void Warn(const JsonValue& value, absl::string_view why);

  absl::StatusOr<RankTable> Finish(absl::string_view format) &&;

 private:
  struct Entry {
    RankTable::Rank rank;
    std::optional<JsonValue> rank_id;
  };

  absl::Status PlaceRanks();
  void OrderServers();

  RankTable table_;
  std::vector<Entry> entries_;
  std::unordered_map<std::string, uint32_t> server_indexes_;
  std::unordered_set<uint64_t> devices_;
  std::unordered_set<std::string> device_addresses_;
  size_t warning_count_ = 0;
};

// Each reads one family of formats. All the keys that they use are listed in rank_table.cc.
absl::StatusOr<RankTable> ReadServerList(const JsonValue& root, absl::string_view version);
absl::StatusOr<RankTable> ReadGroupList(const JsonValue& root);
absl::StatusOr<RankTable> ReadRankList(const JsonValue& root);

}  // namespace hcclx::bootstrap
