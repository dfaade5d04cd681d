// What the library makes of users' and launchers' variables. Nothing here uses the network.
#include <unistd.h>
#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "hcomm/bootstrap/host_address.h"
#include "hcomm/bootstrap/rendezvous_spec.h"
#include "hcomm/config/settings.h"
#include "test/hcomm/bootstrap/support.h"

namespace hcclx::bootstrap {
namespace {

using std::chrono::milliseconds;

// Makes NAME=VALUE items, joined by '|', the whole environment for a while.
class Environment {
 public:
  explicit Environment(const std::string& items) : items_(absl::StrSplit(items, '|')) {
    for (std::string& item : items_) pointers_.push_back(item.data());
    pointers_.push_back(nullptr);
    environ = pointers_.data();
  }
  ~Environment() { environ = original_; }

 private:
  char** original_ = environ;
  std::vector<std::string> items_;
  std::vector<char*> pointers_;
};

absl::StatusOr<config::Settings> SettingsOf(const std::string& items) {
  const Environment environment(items);
  HCCLX_RETURN_IF_ERROR(config::ReadDeviceSettings().status());
  return config::ReadSettings();
}

absl::StatusOr<Launch> LaunchOf(const std::string& items) {
  const Environment environment(items);
  return LaunchFromEnvironment(config::ReadSettings().value());
}

TEST(Settings, ValuesAreHonoured) {
  const config::Settings settings =
      SettingsOf(
          "HCCL_CONNECT_TIMEOUT=7\r|HCCL_EXEC_TIMEOUT=1.25|HCCL_BUFFSIZE=2560|"
          "HCCL_DETERMINISTIC=Strict|HCCLX_TRANSPORT=tcp|HCCL_IF_IP=2001:DB8:0::1|"
          "HCCL_DFS_CONFIG=Cluster_Heartbeat: OFF,new_key:1|HCCLX_EMULATE=Ascend950|"
          "HCCL_IF_BASE_PORT=2000|HCCL_HOST_SOCKET_PORT_RANGE=9,5-7|HCCLX_ROOT_ADDR=[::1]:80|"
          "HCCL_OP_EXPANSION_MODE=AIV|HCCL_RDMA_TC=anything|HCCL_UNKNOWN=1")
          .value();
  EXPECT_EQ(settings.connect_timeout, milliseconds(7000));
  EXPECT_EQ(settings.exec_timeout, milliseconds(1250));
  EXPECT_EQ(settings.heartbeat_timeout, kForever);
  EXPECT_EQ(settings.buffer_bytes, uint64_t{2560} << 20);
  EXPECT_EQ(settings.determinism, config::Determinism::kStrict);
  EXPECT_EQ(settings.emulate, config::Chip::kAscend950);
  EXPECT_EQ(absl::StrCat(settings.transport, " ", settings.if_ip, " ", settings.root_host, " ",
                         *settings.root_port, " ", absl::StrJoin(settings.listen_ports, ",")),
            "tcp 2001:db8::1 ::1 80 9,5,6,7");
  EXPECT_EQ(SettingsOf("HCCL_EXEC_TIMEOUT=0").value().exec_timeout, kForever);
  EXPECT_EQ(SettingsOf("HCCL_EXEC_TIMEOUT=").value().exec_timeout, milliseconds(1'836'000));
}

TEST(Settings, ValuesWorkAsPeopleTypeThem) {
  const auto switches = [](const std::string& value) {
    return SettingsOf(absl::StrCat("HCCL_DETERMINISTIC=", value, "|HCCL_ENTRY_LOG_ENABLE=", value))
        .value();
  };
  for (const char* on : {"1", "True", "ON", "yes\r", "\"true\"", " ' 1 ' "}) {
    EXPECT_EQ(switches(on).determinism, config::Determinism::kRepeatable) << on;
    EXPECT_TRUE(switches(on).entry_log) << on;
  }
  for (const char* off : {"0", "FALSE", "Off", "'no'"}) {
    EXPECT_EQ(switches(off).determinism, config::Determinism::kOff) << off;
    EXPECT_FALSE(switches(off).entry_log) << off;
  }
  const config::Settings settings =
      SettingsOf(
          "HCCLX_HEARTBEAT_TIMEOUT=off|HCCL_EXEC_TIMEOUT=.5|HCCLX_EMULATE=ascend910b3|"
          "HCCL_SOCKET_FAMILY=ipv6|HCCL_HOST_SOCKET_PORT_RANGE=\"5 - 6, 9\"|"
          "HCCL_ALGO='Level0:Ring'|HCCL_WHITELIST_DISABLE=true")
          .value();
  EXPECT_EQ(settings.heartbeat_timeout, kForever);
  EXPECT_EQ(settings.exec_timeout, milliseconds(500));
  EXPECT_EQ(settings.emulate, config::Chip::kAscend910B);
  EXPECT_TRUE(settings.ipv6);
  EXPECT_EQ(absl::StrJoin(settings.listen_ports, ","), "5,6,9");
  EXPECT_TRUE(settings.algo[static_cast<size_t>(Collective::kReduce)] ==
              (config::Families{config::Family::kRing, config::Family::kAuto}));
  const Environment environment("HCCLX_TRACE=0");
  EXPECT_EQ(config::ReadTraceSettings().value().directory, "");
}

TEST(Settings, ABadValueIsNamed) {
  for (const std::string item : {"HCCL_CONNECT_TIMEOUT=0",
                                 "HCCL_CONNECT_TIMEOUT=7201",
                                 "HCCL_CONNECT_TIMEOUT=30s",
                                 "HCCL_EXEC_TIMEOUT=-1",
                                 "HCCL_EXEC_TIMEOUT=1.234",
                                 "HCCL_EXEC_TIMEOUT=2147483648",
                                 "HCCL_BUFFSIZE=0",
                                 "HCCL_DETERMINISTIC=3",
                                 "HCCL_IF_IP=node",
                                 "HCCL_SOCKET_IFNAME=a,,b",
                                 "HCCL_SOCKET_FAMILY=6",
                                 "HCCL_IF_BASE_PORT=80",
                                 "HCCL_HOST_SOCKET_PORT_RANGE=5-9,7",
                                 "HCCL_HOST_SOCKET_PORT_RANGE=9-5",
                                 "HCCL_ENTRY_LOG_ENABLE=always",
                                 "HCCL_DFS_CONFIG=off",
                                 "HCCLX_TRANSPORT=rdma",
                                 "HCCLX_EMULATE=Ascend310",
                                 "HCCLX_DEVICE_COUNT=0",
                                 "HCCLX_ROOT_ADDR=node:0",
                                 "HCCLX_ROOT_ADDR=1",
                                 "HCCLX_HEARTBEAT_TIMEOUT=soon"}) {
    const size_t equals = item.find('=');
    EXPECT_TRUE(Fails(SettingsOf(item).status(), HCCL_E_PARA,
                      item.substr(0, equals) + " is \"" + item.substr(equals + 1) + '"'));
  }
  EXPECT_TRUE(Fails(SettingsOf("HCCL_WHITELIST_DISABLE=0").status(), HCCL_E_PARA,
                    "HCCL_WHITELIST_FILE is not set"));
  EXPECT_TRUE(Fails(SettingsOf("HCCL_WHITELIST_DISABLE=0|HCCL_WHITELIST_FILE=/no/such").status(),
                    HCCL_E_PARA, "/no/such: cannot be read"));
}

TEST(AlgoChoice, EachLevelAndOperationGetsTheNearestFamily) {
  const config::AlgoChoice all =
      config::ParseAlgoChoice(" level1 : H-D_R ; level0:fullmesh;level2:ring").value();
  EXPECT_TRUE(all[static_cast<size_t>(Collective::kReduce)] ==
              (config::Families{config::Family::kMesh, config::Family::kDoubling}));
  const config::AlgoChoice each =
      config::ParseAlgoChoice("allreduce=level0:ring/alltoall=level1:pairwise/allgather=level1:NB")
          .value();
  EXPECT_TRUE(each[static_cast<size_t>(Collective::kAllReduce)] ==
              (config::Families{config::Family::kRing, config::Family::kAuto}));
  EXPECT_TRUE(each[static_cast<size_t>(Collective::kAllGather)] ==
              (config::Families{config::Family::kAuto, config::Family::kDoubling}));
  EXPECT_TRUE(each[static_cast<size_t>(Collective::kBroadcast)] == config::Families{});
}

TEST(AlgoChoice, EachAlgorithmCanBeNamed) {
  for (uint8_t value = 0; value <= static_cast<uint8_t>(Algorithm::kDoubling); ++value) {
    const auto algorithm = static_cast<Algorithm>(value);
    const config::AlgoChoice choice =
        config::ParseAlgoChoice(
            absl::StrCat("reduce=exact:", NameOf(Collective::kReduce, algorithm)))
            .value();
    EXPECT_EQ(choice[static_cast<size_t>(Collective::kReduce)].exact, algorithm);
    EXPECT_TRUE(choice[static_cast<size_t>(Collective::kAllReduce)] == config::Families{});
  }
}

TEST(AlgoChoice, AFaultIsExplained) {
  constexpr std::pair<const char*, const char*> kFaults[] = {
      {"ring", "such as level0:ring"},
      {"level0:rings", "\"rings\" is not an algorithm"},
      {"exact:fullmesh", "use one of mesh, mesh-one-shot"},
      {"level4:ring", "\"level4\" is not a level"},
      {"level0:ring;level0:NA", "level0 is given twice"},
      {"others=level0:ring", "\"others\" is not an operation"},
      {"reduce=level0:null", "use level0:NA"},
      {"level0:ring/reduce=level0:ring", "cannot be mixed"}};
  for (const auto& [text, words] : kFaults) {
    EXPECT_TRUE(Fails(config::ParseAlgoChoice(text).status(), HCCL_E_PARA, words));
  }
}

// The grammar again, for the words that the fuzzer can make, and apart from the parser.
bool IsGrammatical(std::string text) {
  std::erase_if(text, absl::ascii_isspace);
  absl::AsciiStrToLower(&text);
  const auto skip = [&](std::initializer_list<std::string> words) {
    const auto* found = std::ranges::find_if(words, [&](auto& w) { return text.starts_with(w); });
    if (found != words.end()) text.erase(0, found->size());
    return found == words.end() ? "" : *found;
  };
  const auto levels = [&] {
    std::map<std::string, int> uses;
    do {
      const std::string level = skip({"level0:", "level1:", "level2:", "level3:"});
      if (level.empty() || ++uses[level] > 1) return false;
      if (skip({"ring", "na", "nb", "nhr_v1", "nhr"}).empty()) return false;
    } while (!skip({";"}).empty());
    return true;
  };
  if (text.find('=') == text.npos) return text.empty() || (levels() && text.empty());
  do {
    if (skip({"allreduce=", "reduce=", "send="}).empty() || !levels()) return false;
  } while (!skip({"/"}).empty());
  return text.empty();
}

TEST(AlgoChoice, FuzzedTextIsTakenExactlyIfItIsGrammatical) {
  const std::string samples[] = {"level0:NA;level1:NHR_V1", "level2:ring",
                                 "allreduce=level0:ring;level1:NHR/send=level3:NA"};
  const std::string words[] = {"level0", "level1:ring", "ring", "NA", "send=", ";", ":", "/", " "};
  std::mt19937 random(1);
  int accepted = 0;
  for (int round = 0; round < 30'000; ++round) {
    const std::string text = Mutate(samples[round % 3], words, random);
    const absl::Status status = config::ParseAlgoChoice(text).status();
    ASSERT_EQ(status.ok(), IsGrammatical(text)) << text;
    ASSERT_TRUE(status.ok() || Fails(status, HCCL_E_PARA, "HCCL_ALGO: "));
    accepted += status.ok();
  }
  EXPECT_GT(accepted, 300);
}

TEST(HostAddress, FollowsTheOrderThatHcclDocuments) {
  const std::vector<InterfaceAddress> interfaces = {{"lo", "127.0.0.1", true},
                                                    {"docker0", "203.0.113.1"},
                                                    {"eth10", "203.0.113.2"},
                                                    {"eth1", "2001:db8::3"},
                                                    {"eth1", "203.0.113.3"},
                                                    {"ib0", "203.0.113.4"},
                                                    {"br0", "203.0.113.5", false, false}};
  const auto choose = [&](const char* items) {
    return ChooseHostAddress(SettingsOf(items).value(), interfaces);
  };
  constexpr std::pair<const char*, const char*> kChoices[] = {
      {"", "203.0.113.3"},
      {"HCCL_SOCKET_FAMILY=AF_INET6", "2001:db8::3"},
      {"HCCL_SOCKET_IFNAME=ib,eth", "203.0.113.4"},
      {"HCCL_SOCKET_IFNAME==eth,lo", "127.0.0.1"},
      {"HCCL_SOCKET_IFNAME=^eth,ib", "203.0.113.1"},
      {"HCCL_SOCKET_IFNAME=^=eth1", "203.0.113.2"},
      {"HCCL_SOCKET_IFNAME=ib|HCCL_IF_IP=203.0.113.9", "203.0.113.9"}};
  for (const auto& [items, ip] : kChoices) EXPECT_EQ(choose(items).value(), ip) << items;
  EXPECT_TRUE(Fails(choose("HCCL_SOCKET_IFNAME=wl").status(), HCCL_E_PARA, "among br0, docker0"));
}

TEST(Launcher, GivesRankSizeLocalRankAndRankZerosHost) {
  const std::string slurm =
      "SLURM_PROCID=3|SLURM_STEP_NUM_TASKS=4|SLURM_LOCALID=1|SLURM_JOB_ID=9|SLURM_STEP_ID=0|"
      "SLURM_STEP_NODELIST=rack[1-2]-n[07,09],login|";
  const std::string mpi =
      "OMPI_COMM_WORLD_RANK=2|OMPI_COMM_WORLD_SIZE=4|OMPI_COMM_WORLD_LOCAL_RANK=0|";
  const std::string torchrun =
      "TORCHELASTIC_RUN_ID=none|RANK=5|WORLD_SIZE=8|LOCAL_RANK=1|MASTER_ADDR=head|MASTER_PORT="
      "2000|";
  const std::string table = "RANK_TABLE_FILE=" TABLES "/1.0.json|RANK_ID=1|";
  const std::pair<std::string, const char*> cases[] = {
      {slurm, "3/4 1 rack1-n07"},
      {slurm + "SLURM_STEP_NUM_NODES=1", "3/4 1 "},
      {slurm + "HCCLX_ROOT_ADDR=head", "3/4 1 head"},
      {mpi + "OMPI_MCA_orte_hnp_uri=7.0;tcp://203.0.113.7,203.0.113.8:99", "2/4 0 203.0.113.7"},
      {mpi + "PMIX_NAMESPACE=prterun-gpu-a-4711@1", "2/4 0 gpu-a"},
      {mpi + "OMPI_COMM_WORLD_LOCAL_SIZE=4", "2/4 0 "},
      {torchrun, "5/8 1 head"},
      {slurm + torchrun, "5/8 1 head"},
      {slurm + table, "1/3 1 203.0.113.1"}};
  for (const auto& [items, expected] : cases) {
    const auto [rendezvous, local_rank] = LaunchOf(items).value();
    EXPECT_EQ(
        absl::StrCat(rendezvous.rank, "/", rendezvous.size, " ", local_rank, " ", rendezvous.host),
        expected);
  }
  EXPECT_NE(LaunchOf(slurm).value().rendezvous.job,
            LaunchOf("SLURM_STEP_ID=1|" + slurm).value().rendezvous.job);
  EXPECT_EQ(LaunchOf(torchrun + "HCCL_IF_BASE_PORT=2000").value().rendezvous.port, 2001);
  EXPECT_TRUE(Fails(LaunchOf(mpi).status(), HCCL_E_PARA, "set HCCLX_ROOT_ADDR"));
  EXPECT_TRUE(Fails(LaunchOf(table + "RANK_SIZE=8").status(), HCCL_E_PARA, "must be 3"));
  EXPECT_TRUE(Fails(LaunchOf("RANK=4|WORLD_SIZE=4").status(), HCCL_E_PARA, "RANK is \"4\""));
  EXPECT_TRUE(Fails(LaunchOf("SLURM_PROCID=0").status(), HCCL_E_PARA, "no launcher"));
}

}  // namespace
}  // namespace hcclx::bootstrap
