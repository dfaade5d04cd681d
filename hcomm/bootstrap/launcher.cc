#include "hcomm/bootstrap/launcher.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/cgroup.h"
#include "base/fd.h"
#include "base/variable.h"
#include "hcomm/bootstrap/host_address.h"
#include "hcomm/bootstrap/rank_table.h"

namespace hcclx::bootstrap {
namespace {

bool IsSet(const char* name) { return static_cast<bool>(Variable(name)); }
std::string TextOf(const char* name) { return Variable(name).text(); }

// Reads the variables that every launcher has under some name.
absl::StatusOr<LauncherInfo> ReadRanks(const char* launcher, const char* rank, const char* size,
                                       const char* local_rank, const char* local_size) {
  LauncherInfo facts{.name = launcher};
  HCCLX_ASSIGN_OR_RETURN(facts.size, Variable(size).Unsigned(1, kMaxTableRanks));
  HCCLX_ASSIGN_OR_RETURN(facts.rank, Variable(rank).Unsigned(0, facts.size - 1));
  facts.local_rank = facts.rank;
  if (const Variable local(local_rank); local) {
    HCCLX_ASSIGN_OR_RETURN(facts.local_rank, local.Unsigned(0, facts.size - 1));
  }
  facts.one_node = facts.size == 1 || TextOf(local_size) == TextOf(size);
  return facts;
}

absl::StatusOr<LauncherInfo> ReadTorchrun() {
  HCCLX_ASSIGN_OR_RETURN(LauncherInfo facts, ReadRanks("torchrun", "RANK", "WORLD_SIZE",
                                                       "LOCAL_RANK", "LOCAL_WORLD_SIZE"));
  // The run id is "none" unless the user names the run, but no two stores share a port.
  facts.job_id = absl::StrCat(TextOf("TORCHELASTIC_RUN_ID"), ":", TextOf("MASTER_PORT"));
  facts.node = TextOf("GROUP_RANK");
  facts.root_host = TextOf("MASTER_ADDR");
  return facts;
}

// From Open MPI 4's "JOB.0;tcp://A,B:PORT;tcp6://[C],[D]:PORT".
std::vector<std::string> AddressesInUri(absl::string_view uri) {
  std::vector<std::string> addresses;
  for (absl::string_view part : absl::StrSplit(uri, ';')) {
    if (!absl::ConsumePrefix(&part, "tcp://") && !absl::ConsumePrefix(&part, "tcp6://")) continue;
    for (const auto item :
         absl::StrSplit(part.substr(0, part.rfind(':')), absl::ByAnyChar(",[]"))) {
      if (auto ip = CanonicalIp(item)) addresses.push_back(*std::move(ip));
    }
  }
  return addresses;
}

// All ranks must pick alike: the first, or the one in the network that the user chose.
absl::StatusOr<std::string> ChooseAmong(const std::vector<std::string>& addresses,
                                        const config::Settings& settings) {
  if (settings.if_ip.empty() && settings.interfaces.names.empty()) return addresses.front();
  HCCLX_ASSIGN_OR_RETURN(const std::string ours, ChooseHostAddress(settings));
  return *std::ranges::max_element(addresses, {}, [&](const std::string& address) {
    return std::ranges::mismatch(address, ours).in1 - address.begin();
  });
}

absl::StatusOr<LauncherInfo> ReadOpenMpi(const config::Settings& settings) {
  HCCLX_ASSIGN_OR_RETURN(LauncherInfo facts,
                         ReadRanks("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                   "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"));
  const std::string uri = TextOf("OMPI_MCA_orte_hnp_uri");
  const std::string space = TextOf("PMIX_NAMESPACE");
  // Version 4's job number holds only 16 bits of mpirun's identity; the URI adds its port.
  facts.job_id = absl::StrCat(space, ":", uri);
  facts.node = TextOf(uri.empty() ? "PMIX_HOSTNAME" : "OMPI_MCA_orte_local_daemon_uri");
  if (facts.one_node) return facts;
  if (const std::vector<std::string> addresses = AddressesInUri(uri); !addresses.empty()) {
    HCCLX_ASSIGN_OR_RETURN(facts.root_host, ChooseAmong(addresses, settings));
  } else if (const size_t first = space.find('-'), last = space.rfind('-'); first < last) {
    facts.root_host = space.substr(first + 1, last - first - 1);  // "prterun-HOST-PID@JOB"
  }
  return facts;
}

// MPICH puts no job id in the environment, but the proxy that started us has mpirun's host and port
// on its command line. The proxy made the PMI socket, or with -pmi-port is an ancestor.
std::string HydraControlAddress() {
  ucred proxy{.pid = getppid()};
  if (const auto descriptor = ParseUnsigned(TextOf("PMI_FD"), 0, INT32_MAX)) {
    socklen_t size = sizeof(proxy);
    getsockopt(static_cast<int>(*descriptor), SOL_SOCKET, SO_PEERCRED, &proxy, &size);
  }
  const StdioGuard guard;
  for (uint64_t pid = proxy.pid; pid != 0;
       pid = ReadNumber(absl::StrCat("/proc/", pid, "/status"), "PPid:").value_or(0)) {
    std::ifstream command_line(absl::StrCat("/proc/", pid, "/cmdline"));
    for (std::string flag, word; std::getline(command_line, word, '\0'); flag = word) {
      if (flag == "--control-port") return word;
    }
  }
  return "";
}

absl::StatusOr<LauncherInfo> ReadHydra() {
  // With -pmi-port only the PMI server knows the size. Asking it would take the place of the one
  // connection that it allows a rank, which the program's MPI may need.
  const bool by_port = IsSet("PMI_PORT") && !IsSet("PMI_SIZE");
  if (by_port && !IsSet("WORLD_SIZE")) {
    return Error(HCCL_E_PARA,
                 "mpiexec -pmi-port does not tell ranks how many there are; leave that option "
                 "out, or add -genv WORLD_SIZE N");
  }
  HCCLX_ASSIGN_OR_RETURN(LauncherInfo facts, ReadRanks("mpirun", by_port ? "PMI_ID" : "PMI_RANK",
                                                       by_port ? "WORLD_SIZE" : "PMI_SIZE",
                                                       "MPI_LOCALRANKID", "MPI_LOCALNRANKS"));
  const std::string control = HydraControlAddress();
  // Intel's proxy does not name mpirun, but its jobs have an id.
  facts.job_id = IsSet("I_MPI_HYDRA_UUID") ? TextOf("I_MPI_HYDRA_UUID") : control;
  facts.node = TextOf("PMI_HOSTNAME");
  facts.root_host = control.substr(0, control.rfind(':'));
  return facts;
}

// The first host of a Slurm list such as "rack[1-2]-n[07,09-12],login".
std::string FirstHost(absl::string_view list) {
  std::string host;
  for (size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] != '[') {
      host += list[at];
      continue;
    }
    absl::StrAppend(&host, list.substr(at + 1, list.find_first_of(",-]", at) - at - 1));
    at = std::min(list.find(']', at), list.size());
  }
  return host;
}

absl::StatusOr<LauncherInfo> ReadSlurm() {
  HCCLX_ASSIGN_OR_RETURN(LauncherInfo facts,
                         ReadRanks("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID",
                                   "SLURM_STEP_TASKS_PER_NODE"));
  facts.one_node = facts.one_node || TextOf("SLURM_STEP_NUM_NODES") == "1";
  facts.job_id = absl::StrCat(TextOf("SLURM_JOB_ID"), ".", TextOf("SLURM_STEP_ID"));
  facts.node = TextOf("SLURM_NODEID");
  facts.root_host = FirstHost(TextOf("SLURM_STEP_NODELIST"));
  return facts;
}

// Whether this program was typed into the shell of srun --pty or salloc, which is task 0 of a step.
// The ranks that srun starts from there inherit SLURM_PTY_PORT, but have no terminal.
bool InSlurmShell() {
  return IsSet("SLURM_PTY_PORT") && TextOf("SLURM_PROCID") == "0" &&
         TextOf("SLURM_TASK_PID") != absl::StrCat(getpid()) &&
         Fd::Open([] { return open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC); });
}

}  // namespace

// Launchers of one host come first, since users start those with the launchers of many.
Launcher DetectLauncher() {
  if (IsSet("TORCHELASTIC_RUN_ID") && IsSet("RANK")) return Launcher::kTorchrun;
  if (IsSet("RANK_ID") && (IsSet("RANK_TABLE_FILE") || IsSet("MINDSPORE_HCCL_CONFIG_PATH"))) {
    return Launcher::kRankTable;
  }
  if (IsSet("OMPI_COMM_WORLD_RANK")) return Launcher::kOpenMpi;
  if (IsSet("MPI_LOCALRANKID")) return Launcher::kHydra;
  // A batch script has SLURM_PROCID but no step.
  if (IsSet("SLURM_STEP_NUM_TASKS") && !InSlurmShell()) return Launcher::kSlurm;
  if (IsSet("RANK") && IsSet("WORLD_SIZE")) return Launcher::kPlain;
  return Launcher::kNone;
}

absl::StatusOr<LauncherInfo> ReadLauncherInfo(Launcher launcher, const config::Settings& settings) {
  switch (launcher) {
    case Launcher::kOpenMpi:
      return ReadOpenMpi(settings);
    case Launcher::kHydra:
      return ReadHydra();
    case Launcher::kSlurm:
      return ReadSlurm();
    default:
      return ReadTorchrun();
  }
}

}  // namespace hcclx::bootstrap
