#include "hcomm/bootstrap/rendezvous_spec.h"

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <optional>
#include <set>

#include "base/lifetime.h"
#include "base/log.h"
#include "base/text.h"
#include "base/variable.h"
#include "hcomm/bootstrap/launcher.h"

namespace hcclx::bootstrap {
namespace {

constexpr uint32_t kTablePortBase = 60000;
constexpr uint32_t kTablePorts = 32;
// Above Linux's ephemeral range, so that no outgoing connection holds one by chance.
constexpr uint32_t kLauncherPortBase = 61000;
constexpr uint32_t kLauncherPorts = 4000;

constexpr char kSetRootAddress[] = "; set HCCLX_ROOT_ADDR to rank 0's HOST or HOST:PORT";

// `text` if it is an address or a name that could be dialled, and otherwise nothing.
std::string UsableHost(const std::string& text) {
  const std::optional<std::string> ip = CanonicalIp(text);
  if (ip) return *ip == "0.0.0.0" || *ip == "::" ? "" : *ip;
  return IsHostName(text) && text != "reserve" ? text : "";
}

std::optional<uint64_t> MasterPort() {
  return ParseUnsigned(Variable("MASTER_PORT").text(), 1, UINT16_MAX);
}

// The user's rendezvous port at `index`, or `fallback`; the next one if PyTorch's store is there.
uint16_t ChoosePort(const Settings& settings, uint32_t index, uint32_t fallback) {
  const auto at = [&](uint32_t step) {
    const std::vector<uint16_t>& ports = settings.rendezvous_ports;
    return ports.empty() ? fallback + step : ports[(index + step) % ports.size()];
  };
  return static_cast<uint16_t>(at(0) == MasterPort() ? at(1) : at(0));
}

std::string FingerprintOf(const RankTable& table) {
  std::string text;
  for (const RankTable::Server& server : table.servers) {
    absl::StrAppend(&text, server.id.size(), ":", server.id, server.host_ip, ";");
  }
  for (const RankTable::Rank& rank : table.ranks) {
    absl::StrAppend(&text, rank.server, ",", rank.device_id, ",", rank.host_port.value_or(0), ",",
                    rank.pod_name, ";");
  }
  return Fingerprint(text);
}

void LogWarningsOnce(const RankTable& table, const std::string& job) {
  struct Warned {
    std::mutex mutex;
    std::set<std::string> jobs;
  };
  if (table.warnings.empty()) return;
  Warned& warned = ProcessWide<Warned>();
  const std::lock_guard lock(warned.mutex);
  if (!warned.jobs.insert(job).second) return;
  for (const std::string& warning : table.warnings) {
    Log(LogLevel::kWarning, "rank table ", table.name, ": ", warning);
  }
}

std::string RootHostOf(const RankTable& table, const Settings& settings) {
  const RankTable::Server& server = table.servers.front();
  for (const std::string& host :
       {settings.root_host, server.host_ip, UsableHost(Variable("MASTER_ADDR").text())}) {
    if (!host.empty()) return host;
  }
  return table.format == "2.0" ? "" : UsableHost(server.id);
}

absl::StatusOr<Launch> LaunchFromTable(const Settings& settings) {
  std::filesystem::path path = Variable("RANK_TABLE_FILE").text();
  if (path.empty()) path = Variable("MINDSPORE_HCCL_CONFIG_PATH").text();
  // ModelArts names the folder.
  if (std::error_code unused; is_directory(path, unused)) path /= "jobstart_hccl.json";
  HCCLX_ASSIGN_OR_RETURN(const RankTable table, LoadRankTable(path, settings.connect_timeout));
  if (const Variable size("RANK_SIZE"); size && size.text() != absl::StrCat(table.ranks.size())) {
    return size.MustBe(table.ranks.size(), ", the number of ranks in ", Printable(table.name));
  }
  int32_t device = -1;
  for (const char* name : {"DEVICE_ID", "ASCEND_DEVICE_ID"}) {
    if (const auto id = ParseUnsigned(Variable(name).text(), 0, INT32_MAX)) device = *id;
  }
  const auto rank = RankOfIdentity(table, Variable("RANK_ID").text(), device);
  if (!rank.ok()) return Error(HCCL_E_PARA, "RANK_ID does not fit ", rank.status().message());
  HCCLX_ASSIGN_OR_RETURN(const RendezvousSpec rendezvous,
                         RendezvousFromTable(table, *rank, settings));
  const std::vector<uint32_t>& neighbours = table.servers[table.ranks[*rank].server].ranks;
  return Launch{rendezvous,
                static_cast<uint32_t>(std::ranges::find(neighbours, *rank) - neighbours.begin())};
}

}  // namespace

absl::StatusOr<RendezvousSpec> RendezvousFromTable(const RankTable& table, uint32_t rank,
                                                   const Settings& settings) {
  if (rank >= table.ranks.size()) {
    return Error(HCCL_E_PARA, "rank ", rank, " is not in rank table ", Printable(table.name),
                 ", whose ranks are 0 to ", table.ranks.size() - 1);
  }
  RendezvousSpec rendezvous{.rank = rank,
                            .size = static_cast<uint32_t>(table.ranks.size()),
                            .server = table.servers[table.ranks[rank].server].id,
                            .job = FingerprintOf(table)};
  LogWarningsOnce(table, rendezvous.job);
  rendezvous.job_ids = SchedulerJobIds(table.servers.size());
  std::ranges::move(LauncherJobIds(rendezvous.size, settings),
                    std::back_inserter(rendezvous.job_ids));
  if (table.servers.size() == 1) return rendezvous;

  if (std::ranges::count(table.servers, "", &RankTable::Server::host_ip) == 0) {
    for (const RankTable::Server& server : table.servers)
      rendezvous.host_ips.push_back(server.host_ip);
    rendezvous.own_ip = rendezvous.host_ips[table.ranks[rank].server];
  }
  rendezvous.host = RootHostOf(table, settings);
  if (rendezvous.host.empty()) {
    return Error(HCCL_E_PARA, "rank table ", Printable(table.name),
                 " gives no host address for rank 0's server ", Quoted(table.servers.front().id),
                 kSetRootAddress);
  }
  const RankTable::Rank& root = table.ranks.front();
  rendezvous.port = settings.root_port.value_or(root.host_port.value_or(
      ChoosePort(settings, root.device_id, kTablePortBase + root.device_id % kTablePorts)));
  return rendezvous;
}

absl::StatusOr<Launch> LaunchFromEnvironment(const Settings& settings) {
  const Launcher launcher = DetectLauncher();
  if (launcher == Launcher::kNone) {
    return Error(HCCL_E_PARA,
                 "no launcher's variables are set; start the program with hcclx run, mpirun, srun "
                 "or torchrun, or set RANK_TABLE_FILE and RANK_ID");
  }
  if (launcher == Launcher::kRankTable) return LaunchFromTable(settings);
  HCCLX_ASSIGN_OR_RETURN(const LauncherInfo facts, ReadLauncherInfo(launcher, settings));
  RendezvousSpec rendezvous{.rank = facts.rank,
                            .size = facts.size,
                            .job = Fingerprint(absl::StrCat(facts.name, ":", facts.job_id))};
  // The other launchers never give two jobs one id.
  if (launcher == Launcher::kPlain || launcher == Launcher::kTorchrun) {
    rendezvous.job_ids = SchedulerJobIds(facts.one_node ? 1 : 2);
  }
  if (facts.one_node) return Launch{rendezvous, facts.local_rank};

  rendezvous.server = facts.node;
  for (const std::string& host :
       {settings.root_host, facts.root_host, Variable("MASTER_ADDR").text()}) {
    if (rendezvous.host.empty()) rendezvous.host = UsableHost(host);
  }
  if (rendezvous.host.empty()) {
    return Error(HCCL_E_PARA, facts.name, " does not say which host has rank 0", kSetRootAddress);
  }
  const uint32_t spread = std::stoull(rendezvous.job, nullptr, 16) % kLauncherPorts;
  rendezvous.port =
      settings.root_port.value_or(ChoosePort(settings, 0, kLauncherPortBase + spread));
  if (launcher == Launcher::kTorchrun && rendezvous.port == MasterPort()) {
    return Error(HCCL_E_PARA, "port ", rendezvous.port,
                 " is MASTER_PORT, which PyTorch's store holds; give HCCLX_ROOT_ADDR another");
  }
  return Launch{rendezvous, facts.local_rank};
}

bool UnderLauncher() { return DetectLauncher() != Launcher::kNone; }

}  // namespace hcclx::bootstrap
