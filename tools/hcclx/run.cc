#include "tools/hcclx/run.h"

#include <netinet/in.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <random>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "base/variable.h"
#include "hcomm/bootstrap/host_address.h"
#include "hcomm/bootstrap/rank_table.h"
#include "hcomm/bootstrap/rendezvous_spec.h"
#include "hcomm/config/settings.h"
#include "tools/hcclx/supervisor.h"
#include "tools/hcclx/table.h"

namespace hcclx {
namespace {

using Variables = std::map<std::string, std::string>;

constexpr char kTorchDefaultPort[] = "29500";

std::string RandomHex(int words) {
  std::random_device random;
  std::string text;
  for (int word = 0; word < words; ++word) absl::StrAppendFormat(&text, "%08x", random());
  return text;
}

// A free loopback port. While this exists the kernel hands it to nobody, yet a rank that asks for
// it with SO_REUSEADDR can listen there.
class PortReservation {
 public:
  PortReservation() = default;
  PortReservation(const PortReservation&) = delete;
  PortReservation& operator=(const PortReservation&) = delete;
  ~PortReservation() { close(socket_); }

  absl::StatusOr<uint16_t> Reserve() const {
    const int on = 1;
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof(address);
    if (bind(socket_, generic, size) != 0 || getsockname(socket_, generic, &size) != 0 ||
        setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0) {
      return SystemError("cannot find a free port on loopback");
    }
    return ntohs(address.sin_port);
  }

 private:
  int socket_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
};

absl::StatusOr<std::string> MakeLocalTable(const RunOptions& options,
                                           const PortReservation& reservation) {
  if (options.ranks == 0) return Error(HCCL_E_PARA, "give -n RANKS or --rank-table FILE");
  if (options.ranks > config::kMaxDeviceCount) {
    return Error(HCCL_E_PARA, options.ranks, " ranks are more than the limit of ",
                 config::kMaxDeviceCount);
  }
  if (options.servers == 0 || options.servers > options.ranks) {
    return Error(HCCL_E_PARA, "--servers must be from 1 to the number of ranks, ", options.ranks);
  }
  // Unique ids make this a job of its own even if the user gives all jobs one token.
  const std::string job = RandomHex(1);
  std::vector<Host> hosts;
  hosts.reserve(options.servers);
  for (uint32_t index = 0; index < options.servers; ++index) {
    hosts.push_back({absl::StrCat("server", index, "-", job),
                     absl::StrCat("127.0.", index / 254, ".", index % 254 + 1),
                     (options.ranks + options.servers - 1 - index) / options.servers});
  }
  uint16_t port = 0;
  if (options.servers > 1) {
    HCCLX_ASSIGN_OR_RETURN(port, reservation.Reserve());
  }
  return MakeRankTable(hosts, port);
}

absl::StatusOr<std::filesystem::path> MakePrivateFolder() {
  const Variable parent("TMPDIR");
  std::string folder = absl::StrCat(parent ? parent.text() : "/tmp", "/hcclx-XXXXXX");
  if (mkdtemp(folder.data()) == nullptr) {
    return SystemError(absl::StrCat("cannot make ", Printable(folder), " (see TMPDIR)"));
  }
  return std::filesystem::absolute(folder);
}

absl::Status NoSuchServer(const bootstrap::RankTable& table, absl::string_view problem) {
  constexpr size_t kListed = 8;
  std::string ids;
  for (size_t index = 0; index < std::min(kListed, table.servers.size()); ++index) {
    absl::StrAppend(&ids, index == 0 ? "" : ", ", Quoted(table.servers[index].id));
  }
  return Error(HCCL_E_PARA, problem, " in ", Printable(table.name), "; give --server one of ", ids,
               table.servers.size() > kListed ? ", ..." : "");
}

// Compares with this host's name and addresses, and resolves nothing.
absl::StatusOr<std::vector<uint32_t>> RanksOfThisHost(const bootstrap::RankTable& table) {
  HCCLX_ASSIGN_OR_RETURN(const std::vector<bootstrap::InterfaceAddress> addresses,
                         bootstrap::ListInterfaceAddresses());
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, HOST_NAME_MAX);
  const bootstrap::RankTable::Server* found = nullptr;
  for (const bootstrap::RankTable::Server& server : table.servers) {
    const auto is_its = [&](const bootstrap::InterfaceAddress& address) {
      return !address.loopback && address.ip == server.host_ip;
    };
    if (server.id != name && std::ranges::none_of(addresses, is_its)) continue;
    if (found != nullptr) return NoSuchServer(table, "this host matches several servers");
    found = &server;
  }
  if (found == nullptr) return NoSuchServer(table, "this host matches no server");
  return found->ranks;
}

absl::StatusOr<std::vector<uint32_t>> RanksToStart(const bootstrap::RankTable& table,
                                                   const std::string& server) {
  if (!server.empty()) {
    const auto found = std::ranges::find(table.servers, server, &bootstrap::RankTable::Server::id);
    if (found != table.servers.end()) return found->ranks;
    return NoSuchServer(table, absl::StrCat("there is no server_id ", Quoted(server)));
  }
  const auto on_loopback = [](const bootstrap::RankTable::Server& each) {
    return IsLoopback(each.host_ip);
  };
  if (table.servers.size() > 1 && !std::ranges::all_of(table.servers, on_loopback)) {
    return RanksOfThisHost(table);
  }
  std::vector<uint32_t> all(table.ranks.size());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

// What the ranks share, except for the table's path. Bad settings are left for them to report.
absl::StatusOr<Variables> JobVariables(const bootstrap::RankTable& table,
                                       const std::vector<uint32_t>& ranks) {
  const std::string size = absl::StrCat(table.ranks.size());
  // We are the innermost launcher, even under torchrun.
  Variables variables = {{"RANK_SIZE", size},
                         {"WORLD_SIZE", size},
                         {"TORCHELASTIC_RUN_ID", ""},
                         {"TORCHELASTIC_USE_AGENT_STORE", ""}};
  uint32_t devices = 0;
  for (const uint32_t rank : ranks) devices = std::max(devices, table.ranks[rank].device_id + 1);
  if (devices > config::kMaxDeviceCount || ranks.size() > config::kMaxDeviceCount) {
    return Error(HCCL_E_PARA, Printable(table.name), " needs more devices here than the limit of ",
                 config::kMaxDeviceCount);
  }
  if (const auto settings = config::ReadDeviceSettings();
      settings.ok() && settings->count < devices) {
    variables["HCCLX_DEVICE_COUNT"] = absl::StrCat(devices);
  }
  if (ranks.size() == table.ranks.size()) {
    HCCLX_ASSIGN_OR_RETURN(const uint16_t port, PortReservation().Reserve());
    variables["MASTER_ADDR"] = "127.0.0.1";
    variables["MASTER_PORT"] = absl::StrCat(port);
    if (!Variable("HCCLX_JOB_TOKEN")) variables["HCCLX_JOB_TOKEN"] = RandomHex(4);
    return variables;
  }
  HCCLX_ASSIGN_OR_RETURN(const bootstrap::RendezvousSpec rendezvous,
                         bootstrap::RendezvousFromTable(
                             table, 0, config::ReadSettings().value_or(config::Settings())));
  if (!Variable("MASTER_ADDR")) variables["MASTER_ADDR"] = rendezvous.host;
  if (!Variable("MASTER_PORT")) variables["MASTER_PORT"] = kTorchDefaultPort;
  return variables;
}

// The CPUs that we may use, with the hardware threads of each core side by side.
std::vector<int> AllowedCpus() {
  cpu_set_t allowed{};
  sched_getaffinity(0, sizeof(allowed), &allowed);
  std::multimap<int, int> by_core;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed)) continue;
    int first_sibling = cpu;
    std::ifstream(
        absl::StrCat("/sys/devices/system/cpu/cpu", cpu, "/topology/thread_siblings_list")) >>
        first_sibling;
    by_core.emplace(first_sibling, cpu);
  }
  std::vector<int> cpus;
  cpus.reserve(by_core.size());
  for (const auto& [core, cpu] : by_core) cpus.push_back(cpu);
  return cpus;
}

void Pin(std::vector<RankProcess>& processes) {
  const std::vector<int> cpus = AllowedCpus();
  for (size_t index = 0; index < processes.size() && !cpus.empty(); ++index) {
    const size_t begin = index * cpus.size() / processes.size();
    const size_t end = std::max(begin + 1, (index + 1) * cpus.size() / processes.size());
    processes[index].cpus.assign(cpus.begin() + begin, cpus.begin() + end);
  }
}

RankProcess ProcessOf(const bootstrap::RankTable& table, uint32_t rank, Variables variables) {
  const std::vector<uint32_t>& neighbours = table.servers[table.ranks[rank].server].ranks;
  variables["RANK_ID"] = variables["RANK"] = absl::StrCat(rank);
  variables["DEVICE_ID"] = variables["ASCEND_DEVICE_ID"] =
      absl::StrCat(table.ranks[rank].device_id);
  variables["LOCAL_RANK"] = absl::StrCat(std::ranges::find(neighbours, rank) - neighbours.begin());
  variables["LOCAL_WORLD_SIZE"] = absl::StrCat(neighbours.size());
  return {rank, std::move(variables)};
}

}  // namespace

absl::StatusOr<int> Run(const RunOptions& options) {
  if (options.command.empty()) return Error(HCCL_E_PARA, "give the program to run after --");
  const bool new_job = options.rank_table.empty();
  const PortReservation rendezvous_port;
  std::string text;
  if (new_job) {
    HCCLX_ASSIGN_OR_RETURN(text, MakeLocalTable(options, rendezvous_port));
  }
  HCCLX_ASSIGN_OR_RETURN(
      const bootstrap::RankTable table,
      new_job ? bootstrap::ParseRankTable(text, "of hcclx run")
              : bootstrap::LoadRankTable(
                    options.rank_table,
                    config::ReadSettings().value_or(config::Settings()).connect_timeout));
  HCCLX_ASSIGN_OR_RETURN(const std::vector<uint32_t> ranks, RanksToStart(table, options.server));
  HCCLX_ASSIGN_OR_RETURN(Variables variables, JobVariables(table, ranks));

  Job job{.command = options.command,
          .tag_output = options.tag_output,
          .keep_going = options.keep_going,
          .kill_after = std::chrono::duration_cast<Duration>(
              std::chrono::duration<double>(options.kill_after))};
  const absl::StatusOr<std::filesystem::path> scratch = MakePrivateFolder();
  if (scratch.ok()) job.scratch = *scratch;  // Only a new job cannot do without.
  if (new_job) {
    HCCLX_RETURN_IF_ERROR(scratch.status());
    const std::filesystem::path path = job.scratch / "rank_table.json";
    if (absl::Status written = WriteFile(path, text); !written.ok()) {
      std::filesystem::remove_all(job.scratch);
      return written;
    }
    variables["RANK_TABLE_FILE"] = path;
    variables["HCCLX_ROOT_ADDR"] = "";  // It is another job's.
  } else {
    variables["RANK_TABLE_FILE"] = std::filesystem::absolute(options.rank_table);
  }
  for (const uint32_t rank : ranks) {
    RankProcess& process = job.processes.emplace_back(ProcessOf(table, rank, variables));
    if (scratch.ok()) process.startup_error_file = job.scratch / absl::StrCat("error-", rank);
    process.variables["HCCLX_STARTUP_ERROR_FILE"] = process.startup_error_file;
  }
  if (options.pin) Pin(job.processes);
  return Supervise(job);
}

}  // namespace hcclx
