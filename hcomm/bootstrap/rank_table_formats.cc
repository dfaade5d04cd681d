// The three families of rank table. Rules that only describe Ascend chips are not checked.
#include <algorithm>
#include <bitset>
#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "base/text.h"
#include "hcomm/bootstrap/rank_table_builder.h"

namespace hcclx::bootstrap {
namespace {

using Values = std::vector<JsonValue>;

absl::StatusOr<Values> SomeObjects(const JsonValue& list) {
  HCCLX_ASSIGN_OR_RETURN(Values items, list.Objects());
  if (items.empty()) return list.Invalid(" but must have an item");
  return items;
}

absl::Status CheckCount(const JsonValue& count, size_t actual, absl::string_view of_what) {
  HCCLX_ASSIGN_OR_RETURN(const uint32_t stated, count.Unsigned(0, kMaxTableRanks));
  if (stated != actual) return count.Invalid(" but the number of ", of_what, " is ", actual);
  return absl::OkStatus();
}

absl::StatusOr<absl::string_view> Label(const JsonValue& value, std::ptrdiff_t longest) {
  HCCLX_ASSIGN_OR_RETURN(const absl::string_view text, value.Text());
  const auto characters = std::ranges::count_if(text, [](char c) { return (c & 0xC0) != 0x80; });
  if (characters == 0 || characters > longest) {
    return value.Invalid(" but must have from 1 to ", longest, " characters");
  }
  return text;
}

absl::StatusOr<std::optional<uint16_t>> OptionalPort(const JsonValue& value) {
  if (!value || (value.Text().ok() && value.text().empty())) return std::nullopt;
  HCCLX_ASSIGN_OR_RETURN(const uint32_t port, value.Unsigned(1, UINT16_MAX));
  return static_cast<uint16_t>(port);
}

// The host port, after checking the ports that we never use.
absl::StatusOr<std::optional<uint16_t>> ReadPorts(const JsonValue& device) {
  HCCLX_RETURN_IF_ERROR(OptionalPort(device["device_port"]).status());
  HCCLX_RETURN_IF_ERROR(OptionalPort(device["device_vnic_port"]).status());
  return OptionalPort(device["host_port"]);
}

// For an item of server_list or instance_list.
absl::StatusOr<uint32_t> ReadServer(const JsonValue& item, RankTableBuilder& builder) {
  HCCLX_ASSIGN_OR_RETURN(const absl::string_view id, Label(item["server_id"], 64));
  const uint32_t server = builder.ServerIndex(id);
  // In a pod, host_ip is the node's address, so container_ip comes first.
  for (const absl::string_view field : {"container_ip", "host_ip", "server_ip", "host_nic_ip"}) {
    if (builder.OfferHostAddress(server, item[field], field)) continue;
    if (field == "host_ip") {
      return item[field].Invalid(" but must be an IP address; a host name can be the server_id");
    }
    builder.Warn(item[field], ", which is not an IP address");
  }
  builder.OfferHostAddress(server, item["server_id"], "server_id");
  return server;
}

absl::StatusOr<RankTable::Rank> ReadDevice(const JsonValue& device, uint32_t server,
                                           RankTableBuilder& builder) {
  RankTable::Rank rank{.server = server};
  HCCLX_ASSIGN_OR_RETURN(rank.device_id, builder.ClaimDevice(server, device["device_id"]));
  HCCLX_ASSIGN_OR_RETURN(rank.host_port, ReadPorts(device));
  builder.CheckDeviceAddress(device["device_ip"]);
  return rank;
}

// `devices` holds each server's, by index.
absl::Status ReadSuperPods(const JsonValue& list, const std::vector<Values>& devices,
                           RankTableBuilder& builder) {
  HCCLX_ASSIGN_OR_RETURN(const Values pods, list.Objects());
  std::set<absl::string_view> pod_ids;
  for (const JsonValue& pod : pods) {
    HCCLX_ASSIGN_OR_RETURN(const absl::string_view pod_id, Label(pod["super_pod_id"], 1024));
    if (!pod_ids.insert(pod_id).second) return pod["super_pod_id"].Invalid(", a duplicate");
    HCCLX_ASSIGN_OR_RETURN(const Values members, pod["server_list"].Objects());
    std::set<uint32_t> device_ids;
    for (const JsonValue& member : members) {
      const JsonValue server_id = member["server_id"];
      HCCLX_ASSIGN_OR_RETURN(const absl::string_view id, server_id.Text());
      const std::optional<uint32_t> server = builder.FindServer(id);
      if (!server) {
        return Error(HCCL_E_NOT_FOUND, server_id.Describe(), ", which is not in server_list");
      }
      std::string& owner = builder.server(*server).super_pod;
      if (!owner.empty()) return server_id.Invalid(", which is already in pod ", Quoted(owner));
      owner = std::string(pod_id);
      for (const JsonValue& device : devices[*server]) {
        const JsonValue device_id = device["super_device_id"];
        HCCLX_ASSIGN_OR_RETURN(const uint32_t number, device_id.Unsigned(0, UINT32_MAX));
        if (!device_ids.insert(number).second) return device_id.Invalid(", a duplicate in its pod");
      }
    }
  }
  for (uint32_t index = 0; !pods.empty() && index < builder.server_count(); ++index) {
    if (const RankTable::Server& server = builder.server(index); server.super_pod.empty()) {
      return Error(HCCL_E_PARA, "super_pod_list leaves out server_id ", Quoted(server.id));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadGroup(const JsonValue& group, bool lab, std::set<absl::string_view>& pod_names,
                       RankTableBuilder& builder) {
  HCCLX_RETURN_IF_ERROR(group["group_name"].Text().status());
  HCCLX_ASSIGN_OR_RETURN(const Values instances, SomeObjects(group["instance_list"]));
  HCCLX_RETURN_IF_ERROR(CheckCount(group["instance_count"], instances.size(), "instances"));
  std::set<uint32_t> servers;
  size_t device_count = 0;
  for (const JsonValue& instance : instances) {
    HCCLX_ASSIGN_OR_RETURN(const uint32_t server, ReadServer(instance, builder));
    HCCLX_ASSIGN_OR_RETURN(const Values devices, SomeObjects(instance["devices"]));
    absl::string_view pod_name;
    if (!lab) {
      HCCLX_ASSIGN_OR_RETURN(pod_name, Label(instance["pod_name"], 1024));
      if (!pod_names.insert(pod_name).second) return instance["pod_name"].Invalid(", a duplicate");
    } else if (devices.size() != 1) {
      return instance["devices"].Invalid(" of ", devices.size(), " but one rank_id takes one");
    }
    for (const JsonValue& device : devices) {
      HCCLX_ASSIGN_OR_RETURN(RankTable::Rank rank, ReadDevice(device, server, builder));
      rank.pod_name = std::string(pod_name);
      HCCLX_RETURN_IF_ERROR(builder.AddRank(
          std::move(rank), lab ? std::optional(instance["rank_id"]) : std::nullopt));
    }
    servers.insert(server);
    device_count += devices.size();
  }
  if (lab) HCCLX_RETURN_IF_ERROR(CheckCount(group["server_num"], servers.size(), "servers"));
  return CheckCount(group[lab ? "device_num" : "device_count"], device_count, "devices");
}

// Gives the address if it belongs to a host's NIC rather than to a chip.
absl::StatusOr<std::optional<JsonValue>> ReadLevelAddress(const JsonValue& item,
                                                          RankTableBuilder& builder) {
  constexpr size_t kEidDigits = 32;
  const JsonValue address = item["addr"];
  const std::string type = absl::AsciiStrToUpper(item["addr_type"].text());
  if (type != "IPV4" && type != "IPV6" && type != "EID") {
    return item["addr_type"].Invalid(" but must be IPV4, IPV6 or EID");
  }
  HCCLX_ASSIGN_OR_RETURN(const absl::string_view text, address.Text());
  HCCLX_ASSIGN_OR_RETURN(const Values ports, item["ports"].Items());
  if (ports.empty()) return item["ports"].Invalid(" but must have an item");
  if (type == "EID") {
    if (text.size() != kEidDigits || !std::ranges::all_of(text, absl::ascii_isxdigit)) {
      builder.Warn(address, ", which is not 32 hex digits");
    }
  } else if (std::ranges::any_of(ports, [](JsonValue port) { return port.text() == "d2h"; })) {
    return address;
  } else {
    builder.CheckDeviceAddress(address);
  }
  return std::nullopt;
}

struct Placement {
  absl::string_view instance;  // At layer 0; empty if the rank has no such layer.
  std::optional<JsonValue> host_nic;
};

absl::StatusOr<Placement> ReadLevels(const JsonValue& list, RankTableBuilder& builder) {
  HCCLX_ASSIGN_OR_RETURN(const Values levels, list.Objects());
  Placement placement;
  std::bitset<8> layers;
  for (const JsonValue& level : levels) {
    HCCLX_ASSIGN_OR_RETURN(const uint32_t layer, level["net_layer"].Unsigned(0, layers.size() - 1));
    if (layers[layer]) return level["net_layer"].Invalid(", a duplicate");
    layers[layer] = true;
    HCCLX_ASSIGN_OR_RETURN(const absl::string_view instance, Label(level["net_instance_id"], 1024));
    if (layer == 0) placement.instance = instance;
    HCCLX_ASSIGN_OR_RETURN(const Values addresses, level["rank_addr_list"].Objects());
    for (const JsonValue& item : addresses) {
      HCCLX_ASSIGN_OR_RETURN(const auto host_nic, ReadLevelAddress(item, builder));
      if (!placement.host_nic) placement.host_nic = host_nic;
    }
  }
  return placement;
}

// device_id may repeat here, because one layer-0 instance may span hosts.
absl::Status ReadRank(const JsonValue& item, uint32_t id, RankTableBuilder& builder) {
  RankTable::Rank rank;
  HCCLX_ASSIGN_OR_RETURN(rank.device_id, item["device_id"].Unsigned(0, INT32_MAX));
  HCCLX_RETURN_IF_ERROR(item["local_id"].Unsigned(0, INT32_MAX).status());
  HCCLX_ASSIGN_OR_RETURN(rank.host_port, ReadPorts(item));
  HCCLX_ASSIGN_OR_RETURN(const Placement placement, ReadLevels(item["level_list"], builder));
  if (placement.instance.empty()) {
    builder.Warn(item["level_list"], " without net_layer 0, so the rank is a server by itself");
    rank.server = builder.ServerIndex(absl::StrCat("rank ", id));
  } else {
    rank.server = builder.ServerIndex(placement.instance);
  }
  const auto offer = [&](const JsonValue& address, absl::string_view field) {
    if (!builder.OfferHostAddress(rank.server, address, field)) {
      builder.Warn(address, ", which is not an IP address");
    }
  };
  if (const JsonValue plane = item["control_plane"]) {
    HCCLX_RETURN_IF_ERROR(plane["addr"].Text().status());
    HCCLX_RETURN_IF_ERROR(OptionalPort(plane["listen_port"]).status());
    offer(plane["addr"], "control_plane");
  }
  if (placement.host_nic) offer(*placement.host_nic, "d2h address");
  return builder.AddRank(std::move(rank), item["rank_id"]);
}

}  // namespace

absl::StatusOr<RankTable> ReadServerList(const JsonValue& root, absl::string_view version) {
  if (!root["server_list"]) {
    return root["server_list"].Invalid(" at the top level, so this is not an HCCL rank table");
  }
  HCCLX_ASSIGN_OR_RETURN(const Values servers, SomeObjects(root["server_list"]));
  if (const JsonValue count = root["server_count"]) {
    HCCLX_RETURN_IF_ERROR(CheckCount(count, servers.size(), "servers"));
  }
  RankTableBuilder builder;
  std::vector<Values> devices;
  for (const JsonValue& item : servers) {
    HCCLX_ASSIGN_OR_RETURN(const uint32_t server, ReadServer(item, builder));
    if (server < devices.size()) {
      return item["server_id"].Invalid(", a duplicate of ", servers[server]["server_id"].Path());
    }
    HCCLX_ASSIGN_OR_RETURN(devices.emplace_back(), SomeObjects(item["device"]));
    for (const JsonValue& device : devices.back()) {
      HCCLX_ASSIGN_OR_RETURN(RankTable::Rank rank, ReadDevice(device, server, builder));
      HCCLX_RETURN_IF_ERROR(builder.AddRank(std::move(rank), device["rank_id"]));
    }
  }
  if (const JsonValue pods = root["super_pod_list"]; pods && version == "1.2") {
    HCCLX_RETURN_IF_ERROR(ReadSuperPods(pods, devices, builder));
  }
  return std::move(builder).Finish(version);
}

absl::StatusOr<RankTable> ReadGroupList(const JsonValue& root) {
  HCCLX_ASSIGN_OR_RETURN(const Values groups, SomeObjects(root["group_list"]));
  HCCLX_RETURN_IF_ERROR(CheckCount(root["group_count"], groups.size(), "groups"));
  const bool lab = static_cast<bool>(root["deploy_mode"]);
  if (const JsonValue nic = root["para_plane_nic_location"]; lab && nic.text() != "device") {
    return nic.Invalid(" but must be \"device\"");
  }
  RankTableBuilder builder;
  std::set<absl::string_view> pod_names;
  for (const JsonValue& group : groups) {
    HCCLX_RETURN_IF_ERROR(ReadGroup(group, lab, pod_names, builder));
  }
  return std::move(builder).Finish(lab ? "group_list-lab" : "group_list-pod");
}

absl::StatusOr<RankTable> ReadRankList(const JsonValue& root) {
  HCCLX_ASSIGN_OR_RETURN(const Values items, SomeObjects(root["rank_list"]));
  HCCLX_RETURN_IF_ERROR(CheckCount(root["rank_count"], items.size(), "ranks"));
  // In rank order, so that a server's address is that of its first rank.
  std::vector<std::pair<uint32_t, JsonValue>> ranks;
  for (const JsonValue& item : items) {
    HCCLX_ASSIGN_OR_RETURN(const uint32_t id, item["rank_id"].Unsigned(0, items.size() - 1));
    ranks.emplace_back(id, item);
  }
  std::ranges::stable_sort(ranks, {}, [](const auto& rank) { return rank.first; });
  RankTableBuilder builder;
  for (const auto& [id, item] : ranks) HCCLX_RETURN_IF_ERROR(ReadRank(item, id, builder));
  return std::move(builder).Finish("2.0");
}

}  // namespace hcclx::bootstrap
