#include "hcomm/bootstrap/rank_table.h"

#include <thread>

#include "base/text.h"
#include "hcomm/bootstrap/rank_table_builder.h"
#include "hcomm/config/json.h"

namespace hcclx::bootstrap {
namespace {

// Every key that a reader looks at. The rest are dropped while parsing.
constexpr absl::string_view kKeys[] = {
    "version", "status",
    // 1.0 and 1.2
    "server_count", "server_list", "server_id", "container_ip", "host_ip", "server_ip",
    "host_nic_ip", "device", "rank_id", "device_id", "device_ip", "host_port", "device_port",
    "device_vnic_port", "super_pod_list", "super_pod_id", "super_device_id",
    // group_list
    "deploy_mode", "para_plane_nic_location", "group_count", "group_list", "group_name",
    "instance_count", "instance_list", "device_count", "device_num", "server_num", "pod_name",
    "devices",
    // 2.0
    "rank_count", "rank_list", "local_id", "control_plane", "listen_port", "level_list",
    "net_layer", "net_instance_id", "rank_addr_list", "addr_type", "addr", "ports"};

absl::Status InTable(absl::string_view name, const absl::Status& fault,
                     absl::string_view advice = "") {
  return Error(HcclCodeOf(fault), "rank table ", Printable(name), ": ", fault.message(), advice);
}

// Tools that rewrite JSON turn an unquoted 1.0 into 1.
std::string VersionOf(const JsonValue& root) {
  const absl::string_view text = root["version"].text();
  return absl::StrCat(text, text == "1" || text == "2" ? ".0" : "");
}

// Whether a controller says that it is still writing.
bool IsUnfinished(const JsonValue& root) {
  return VersionOf(root) != "2.0" && root["status"] && root["status"].text() != "completed";
}

absl::StatusOr<RankTable> ReadFormat(const JsonValue& root) {
  if (!root.IsObject()) return Error(HCCL_E_INTERNAL, root.Describe(), " but must be an object");
  const std::string version = VersionOf(root);
  if (version == "2.0") return ReadRankList(root);
  if (root["status"].text() != "completed") {
    return Error(HCCL_E_INTERNAL, root["status"].Describe(), " but must be \"completed\"");
  }
  if (version == "1.0" || version == "1.2") return ReadServerList(root, version);
  if (root["version"]) {
    return Error(HCCL_E_NOT_SUPPORT, root["version"].Describe(),
                 " but must be \"1.0\", \"1.2\" or \"2.0\"");
  }
  if (root["group_list"]) return ReadGroupList(root);
  return root["version"].Invalid(", and so is group_list; server_list needs version \"1.0\"");
}

absl::StatusOr<RankTable> ReadTable(const JsonValue& root, absl::string_view name) {
  absl::StatusOr<RankTable> table = ReadFormat(root);
  if (!table.ok()) return InTable(name, table.status());
  table->name = std::string(name);
  return table;
}

absl::StatusOr<config::JsonDocument> LoadDocument(const std::string& path) {
  HCCLX_ASSIGN_OR_RETURN(const std::string text, config::ReadSmallFile(path));
  return config::JsonDocument::Parse(text, kKeys);
}

}  // namespace

absl::StatusOr<RankTable> ParseRankTable(absl::string_view json, absl::string_view name) {
  const absl::StatusOr<config::JsonDocument> document = config::JsonDocument::Parse(json, kKeys);
  if (!document.ok()) return InTable(name, document.status());
  return ReadTable(document->root(), name);
}

absl::StatusOr<RankTable> LoadRankTable(const std::string& path, Duration wait_for_completed) {
  constexpr auto kRereadInterval = std::chrono::milliseconds(100);
  const Deadline deadline = After(wait_for_completed);
  for (bool waiting = false;; waiting = true) {
    const absl::StatusOr<config::JsonDocument> document = LoadDocument(path);
    // Once we are waiting, a file that is absent or half written is being replaced.
    const bool unfinished = document.ok() ? IsUnfinished(document->root()) : waiting;
    if (unfinished && Clock::now() < deadline) {
      std::this_thread::sleep_for(kRereadInterval);
      continue;
    }
    if (document.ok() && !unfinished) return ReadTable(document->root(), path);
    return InTable(path, document.ok() ? ReadFormat(document->root()).status() : document.status(),
                   waiting ? absl::StrCat("; waited ", Seconds(wait_for_completed),
                                          " s for it (HCCL_CONNECT_TIMEOUT)")
                           : "");
  }
}

absl::StatusOr<uint32_t> RankOfIdentity(const RankTable& table, absl::string_view rank_or_pod_name,
                                        int32_t physical_device) {
  const auto size = static_cast<uint32_t>(table.ranks.size());
  const auto on_device = [&](uint64_t rank) {
    return int64_t{table.ranks[rank].device_id} == physical_device;
  };
  // A pod may be named with digits, so the device decides between the two readings.
  const std::optional<uint64_t> number = ParseUnsigned(rank_or_pod_name, 0, size - 1);
  if (number && on_device(*number)) return static_cast<uint32_t>(*number);
  std::vector<uint32_t> in_pod;
  for (uint32_t rank = 0; rank < size && !rank_or_pod_name.empty(); ++rank) {
    if (table.ranks[rank].pod_name != rank_or_pod_name) continue;
    if (on_device(rank)) return rank;
    in_pod.push_back(rank);
  }
  if (number) return static_cast<uint32_t>(*number);
  if (in_pod.size() == 1) return in_pod.front();
  if (in_pod.empty()) {
    return InTable(table.name, Error(HCCL_E_PARA, Quoted(rank_or_pod_name),
                                     " is neither a rank from 0 to ", size - 1, " nor a pod_name"));
  }
  return InTable(
      table.name,
      Error(HCCL_E_PARA, "pod ", Quoted(rank_or_pod_name), " has ", in_pod.size(), " ranks and ",
            physical_device < 0 ? "no device is given"
                                : absl::StrCat("none is on device ", physical_device),
            "; set ASCEND_DEVICE_ID to a device_id of the pod"));
}

}  // namespace hcclx::bootstrap
