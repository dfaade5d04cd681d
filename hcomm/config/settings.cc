#include "hcomm/config/settings.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/text.h"
#include "base/variable.h"
#include "hcomm/config/json.h"
#include "transport/traits.h"

namespace hcclx::config {
namespace {

using Pair = std::pair<absl::string_view, absl::string_view>;
using Words = std::initializer_list<absl::string_view>;

constexpr uint32_t kLastPort = 65535;

// The position in `words` of the variable's value, in any case; `unset` if it has none.
template <typename List = Words>
absl::StatusOr<size_t> OneOf(const Variable& variable, const List& words, size_t unset = 0) {
  if (!variable) return unset;
  const auto found = std::ranges::find_if(
      words, [&](absl::string_view word) { return absl::EqualsIgnoreCase(word, variable.text()); });
  if (found == words.end()) return variable.MustBe("one of ", absl::StrJoin(words, ", "));
  return found - words.begin();
}

// Seconds, of which 0 means no limit.
absl::Status ReadTimeout(const Variable& variable, size_t decimals, Duration& timeout) {
  constexpr uint64_t kMaxSeconds = INT32_MAX;
  constexpr size_t kNanosecondDigits = 9;
  if (!variable) return absl::OkStatus();
  const std::string text = ParseSwitch(variable.text()).value_or(true) ? variable.text() : "0";
  std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits('.', 1));
  const bool well_formed = text != "." && parts.second.size() <= decimals;
  parts.second.resize(kNanosecondDigits, '0');
  const auto nanoseconds =
      ParseUnsigned(parts.first + parts.second, 0, kMaxSeconds * std::nano::den);
  if (!well_formed || !nanoseconds) {
    return variable.MustBe("seconds from 0 (no limit) to ", kMaxSeconds,
                           ", with no unit and at most ", decimals, " decimals");
  }
  timeout = *nanoseconds == 0 ? kForever : std::chrono::nanoseconds(*nanoseconds);
  return absl::OkStatus();
}

struct Emulated {
  Chip chip = Chip::kNone;
  std::string soc_name;
};

absl::StatusOr<Emulated> ReadChip() {
  // The 910_93 series has the dies of the 910B.
  constexpr std::pair<absl::string_view, Chip> kFamilies[] = {
      {"910B", Chip::kAscend910B}, {"910_93", Chip::kAscend910B}, {"950", Chip::kAscend950}};
  const Variable variable("HCCLX_EMULATE");
  const std::string name = absl::AsciiStrToUpper(variable.Normalized());
  if (!variable || name == "NONE" || !ParseSwitch(name).value_or(true)) return Emulated();
  const absl::string_view model = absl::StripPrefix(name, "ASCEND");
  const bool one_word = std::ranges::all_of(
      model, [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-'; });
  for (const auto& [family, chip] : kFamilies) {
    if (one_word && absl::StartsWith(model, family)) {
      return Emulated{chip, absl::StrCat("Ascend", model)};
    }
  }
  return variable.MustBe(
      "a chip of the Ascend910B, Ascend910_93 or Ascend950 series, such as Ascend910B3");
}

absl::StatusOr<Determinism> ParseDeterminism(const Variable& variable) {
  if (const auto on = ParseSwitch(variable.text())) {
    return *on ? Determinism::kRepeatable : Determinism::kOff;
  }
  if (variable.Normalized() == "strict" || variable.text() == "2") return Determinism::kStrict;
  return variable.MustBe("false, true or strict");
}

absl::Status ReadTimeouts(Settings& settings) {
  if (const Variable connect("HCCL_CONNECT_TIMEOUT"); connect) {
    HCCLX_ASSIGN_OR_RETURN(const uint64_t seconds,
                           connect.Unsigned(1, 7200, " (seconds, with no unit)"));
    settings.connect_timeout = std::chrono::seconds(seconds);
  }
  HCCLX_RETURN_IF_ERROR(ReadTimeout(Variable("HCCL_EXEC_TIMEOUT"), 2, settings.exec_timeout));
  return ReadTimeout(Variable("HCCLX_HEARTBEAT_TIMEOUT"), 9, settings.heartbeat_timeout);
}

absl::Status ReadFaultDetection(Settings& settings) {
  const Variable variable("HCCL_DFS_CONFIG");
  const std::string text = variable.Normalized();
  for (const absl::string_view item : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    if (!absl::StrContains(item, ':')) return variable.MustBe("KEY:VALUE items joined by commas");
    const auto [key, value] = Pair(absl::StrSplit(item, absl::MaxSplits(':', 1)));
    const std::optional<bool> on = ParseSwitch(value);
    const char* expected = nullptr;
    if (key == "cluster_heartbeat" || key == "stuck_detection" || key == "task_exception") {
      if (!on.has_value()) expected = "on or off";
    } else if (key == "inconsistent_check") {
      if (!on.has_value() && value != "first") expected = "on, first or off";
    } else if (key == "connection_fault_detection_time") {
      if (value != "0" && !ParseUnsigned(value, 20, 7200)) expected = "0, or from 20 to 7200";
    } else if (key == "task_monitor_interval") {
      if (!ParseUnsigned(value, 0, 7'200'000)) expected = "from 0 to 7200000";
    }
    if (expected != nullptr) {
      return Error(HCCL_E_PARA, variable.name(), ": ", key, " is ", Quoted(value), " but must be ",
                   expected);
    }
    if (key == "cluster_heartbeat" && !*on) settings.heartbeat_timeout = kForever;
  }
  return absl::OkStatus();
}

absl::Status ReadCollectives(Settings& settings) {
  if (const Variable size("HCCL_BUFFSIZE"); size) {
    HCCLX_ASSIGN_OR_RETURN(const uint64_t mebibytes,
                           size.Unsigned(1, 9'999'999'999, " (MiB, with no unit)"));
    settings.buffer_bytes = mebibytes << 20;
  }
  if (const Variable mode("HCCL_DETERMINISTIC"); mode) {
    HCCLX_ASSIGN_OR_RETURN(settings.determinism, ParseDeterminism(mode));
  }
  settings.algo_text = Variable("HCCL_ALGO").text();
  HCCLX_ASSIGN_OR_RETURN(settings.algo, ParseAlgoChoice(settings.algo_text));
  const std::vector<std::string> transports = transport::Choices();
  HCCLX_ASSIGN_OR_RETURN(const size_t chosen, OneOf(Variable("HCCLX_TRANSPORT"), transports));
  settings.transport = transports[chosen];
  HCCLX_ASSIGN_OR_RETURN(settings.entry_log, Variable("HCCL_ENTRY_LOG_ENABLE").Switch(false));
  HCCLX_ASSIGN_OR_RETURN(const Emulated emulated, ReadChip());
  settings.emulate = emulated.chip;
  return absl::OkStatus();
}

absl::Status ReadInterface(Settings& settings) {
  if (const Variable address("HCCL_IF_IP"); address) {
    settings.if_ip = CanonicalIp(address.text()).value_or("");
    if (settings.if_ip.empty()) return address.MustBe("one IPv4 or IPv6 address of this host");
  }
  if (const Variable filter("HCCL_SOCKET_IFNAME"); filter) {
    absl::string_view names = filter.text();
    settings.interfaces.exclude = absl::ConsumePrefix(&names, "^");
    settings.interfaces.exact = absl::ConsumePrefix(&names, "=");
    for (const absl::string_view name : absl::StrSplit(names, ',')) {
      if (settings.interfaces.names.emplace_back(absl::StripAsciiWhitespace(name)).empty()) {
        return filter.MustBe("[^][=]NAME[,NAME...] with no empty name");
      }
    }
  }
  HCCLX_ASSIGN_OR_RETURN(const size_t family, OneOf(Variable("HCCL_SOCKET_FAMILY"),
                                                    {"AF_INET", "AF_INET6", "IPv4", "IPv6"}));
  settings.ipv6 = family % 2 == 1;
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint16_t>> ParsePortList(const Variable& variable) {
  std::vector<uint16_t> ports;
  std::vector<bool> listed(kLastPort + 1);
  for (const absl::string_view item : absl::StrSplit(variable.text(), ',')) {
    const auto range = ParseRange(item, 1, kLastPort);
    if (!range) {
      return variable.MustBe("auto, or a list of ports and ranges such as 60000,60050-60100");
    }
    for (uint64_t next = range->first; next <= range->second; ++next) {
      if (listed[next]) return variable.MustBe("free of overlaps; it has port ", next, " twice");
      listed[next] = true;
      ports.push_back(static_cast<uint16_t>(next));
    }
  }
  return ports;
}

absl::Status ReadPorts(Settings& settings) {
  constexpr uint64_t kPortsFromBase = 32;
  if (const Variable variable("HCCL_IF_BASE_PORT"); variable) {
    HCCLX_ASSIGN_OR_RETURN(const uint64_t base, variable.Unsigned(1024, 65520));
    settings.base_port = static_cast<uint16_t>(base);
    for (uint64_t port = base; port < base + kPortsFromBase && port <= kLastPort; ++port) {
      settings.listen_ports.push_back(static_cast<uint16_t>(port));
    }
    settings.rendezvous_ports = settings.listen_ports;
  }
  if (const Variable range("HCCL_HOST_SOCKET_PORT_RANGE"); range) {
    settings.base_port.reset();
    settings.listen_ports.clear();
    if (!absl::EqualsIgnoreCase(range.text(), "auto")) {
      HCCLX_ASSIGN_OR_RETURN(settings.listen_ports, ParsePortList(range));
      settings.rendezvous_ports = settings.listen_ports;
    }
  }
  return absl::OkStatus();
}

absl::Status ReadRootAddress(Settings& settings) {
  const Variable variable("HCCLX_ROOT_ADDR");
  if (!variable) return absl::OkStatus();
  absl::string_view host = variable.text();
  const size_t colon = host.rfind(':');
  const bool has_port = colon != host.npos && !CanonicalIp(host) && host.back() != ']';
  if (has_port) {
    settings.root_port = ParseUnsigned(host.substr(colon + 1), 1, kLastPort);
    host = host.substr(0, colon);
  }
  if (absl::StartsWith(host, "[") && absl::ConsumeSuffix(&host, "]")) host.remove_prefix(1);
  settings.root_host = CanonicalIp(host).value_or(IsHostName(host) ? std::string(host) : "");
  if (settings.root_host.empty() || (has_port && !settings.root_port)) {
    return variable.MustBe("rank 0's HOST, HOST:PORT or [IPV6]:PORT, with a port from 1 to 65535");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> LoadWhitelist(const std::string& path) {
  static constexpr absl::string_view kKeys[] = {"host_ip"};
  HCCLX_ASSIGN_OR_RETURN(const std::string text, ReadSmallFile(path));
  HCCLX_ASSIGN_OR_RETURN(const JsonDocument document, JsonDocument::Parse(text, kKeys));
  const JsonValue list = document.root()["host_ip"];
  HCCLX_ASSIGN_OR_RETURN(const std::vector<JsonValue> items, list.Items());
  if (items.empty()) return list.Invalid(", so no host could join");
  std::vector<std::string> addresses;
  for (const JsonValue& item : items) {
    std::optional<std::string> address = CanonicalIp(item.text());
    if (!address) return item.Invalid(" but must be an IP address");
    addresses.push_back(*std::move(address));
  }
  return addresses;
}

absl::Status ReadAccess(Settings& settings) {
  settings.job_token = Variable("HCCLX_JOB_TOKEN").text();
  HCCLX_ASSIGN_OR_RETURN(const bool disabled, Variable("HCCL_WHITELIST_DISABLE").Switch(true));
  if (disabled) return absl::OkStatus();
  const Variable file("HCCL_WHITELIST_FILE");
  if (!file) return file.MustBe("a file's path, because HCCL_WHITELIST_DISABLE is 0");
  auto whitelist = LoadWhitelist(file.text());
  if (!whitelist.ok()) {
    return Error(HCCL_E_PARA, file.name(), " ", Printable(file.text()), ": ",
                 whitelist.status().message());
  }
  settings.whitelist = *std::move(whitelist);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<DeviceSettings> ReadDeviceSettings() {
  DeviceSettings settings;
  HCCLX_ASSIGN_OR_RETURN(const size_t kind, OneOf(Variable("HCCLX_DEVICE"), {"host", "cuda"}));
  settings.cuda = kind == 1;
  if (const Variable count("HCCLX_DEVICE_COUNT"); count) {
    HCCLX_ASSIGN_OR_RETURN(settings.count, count.Unsigned(1, kMaxDeviceCount));
  }
  settings.visible = Variable("ASCEND_RT_VISIBLE_DEVICES").text();
  HCCLX_ASSIGN_OR_RETURN(const Emulated emulated, ReadChip());
  settings.soc_name = emulated.soc_name;
  return settings;
}

absl::StatusOr<TraceSettings> ReadTraceSettings() {
  TraceSettings settings = {.directory = Variable("HCCLX_TRACE").text()};
  if (!ParseSwitch(settings.directory).value_or(true)) settings.directory.clear();
  if (const Variable records("HCCLX_TRACE_RECORDS"); records) {
    HCCLX_ASSIGN_OR_RETURN(settings.records, records.Unsigned(100, 100'000'000));
  }
  return settings;
}

absl::StatusOr<Settings> ReadSettings() {
  Settings settings;
  for (const auto read : {ReadTimeouts, ReadFaultDetection, ReadCollectives, ReadInterface,
                          ReadPorts, ReadRootAddress, ReadAccess}) {
    HCCLX_RETURN_IF_ERROR(read(settings));
  }
  return settings;
}

}  // namespace hcclx::config
