// Faulty and fuzzed tables. test/tools/test_table.py covers what good ones mean.
#include "hcomm/bootstrap/rank_table.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "hcomm/bootstrap/rendezvous_spec.h"
#include "hcomm/config/json.h"
#include "test/hcomm/bootstrap/support.h"

namespace hcclx::bootstrap {
namespace {

constexpr const char* kPod = "group_list-pod";
constexpr const char* kLab = "group_list-lab";

std::string Sample(const char* format) {
  return config::ReadSmallFile(absl::StrCat(TABLES "/", format, ".json")).value();
}

// Apostrophes stand for quotes.
std::string Quotes(std::string text) {
  std::ranges::replace(text, '\'', '"');
  return text;
}

absl::StatusOr<RankTable> Edited(const char* format, const char* from, const char* to) {
  return ParseRankTable(absl::StrReplaceAll(Sample(format), {{Quotes(from), Quotes(to)}}),
                        "job.json");
}

TEST(RankTable, AFaultNamesTheFileTheFieldAndTheValue) {
  constexpr struct {
    const char *format, *from, *to;
    HcclResult code;
    const char* words;
  } kFaults[] = {
      {"1.0", "'16667'}", "'16667',}", HCCL_E_INTERNAL, "malformed JSON at line 10"},
      {"1.0", "'completed',", "'completed', // done", HCCL_E_INTERNAL, "malformed JSON at line 3"},
      {"1.0", "'status'", "'state'", HCCL_E_INTERNAL, "status is missing"},
      {"1.0", "'1.0'", "'1.1'", HCCL_E_NOT_SUPPORT, "version is '1.1'"},
      {"1.0", "'version'", "'edition'", HCCL_E_NOT_FOUND, "version is missing"},
      {"1.0", "'server_list'", "'server_group_list'", HCCL_E_NOT_FOUND, "server_list is missing"},
      {"1.0", "count': '2'", "count': '3'", HCCL_E_PARA, "server_count is '3'"},
      {"1.0", "'west'", "'east'", HCCL_E_PARA, "server_list[1].server_id is 'east', a duplicate"},
      {"1.0", "'west'", "''", HCCL_E_PARA, "server_list[0].server_id is ''"},
      {"1.0", "'203.0.113.1'", "'node'", HCCL_E_PARA, "server_list[1].host_ip is 'node'"},
      {"1.0", "'rank_id': '2', ", "", HCCL_E_NOT_FOUND, "server_list[0].device[0].rank_id is miss"},
      {"1.0", "id': '2'", "id': '3'", HCCL_E_PARA, "server_list[0].device[0].rank_id is '3'"},
      {"1.0", "id': '2'", "id': -2", HCCL_E_PARA, "server_list[0].device[0].rank_id is '-2'"},
      {"1.0", "id': '2'", "id': 1.5", HCCL_E_PARA, "server_list[0].device[0].rank_id is '1.5'"},
      {"1.0", "id': '2'", "id': '1'", HCCL_E_PARA, "server_list[1].device[0].rank_id is '1', a d"},
      {"1.0", "id': '2'", "id': 2, 'rank_id': 1", HCCL_E_PARA,
       "server_list[0].device[0].rank_id is given twice"},
      {"1.0", "'5'", "'4'", HCCL_E_PARA, "server_list[1].device[1].device_id is '4', a duplicate"},
      {"1.0", "16667", "65536", HCCL_E_PARA, "server_list[1].device[1].device_port is '65536'"},
      {"1.2", "'west'}", "'north'}", HCCL_E_NOT_FOUND,
       "super_pod_list[0].server_list[0].server_id is 'north'"},
      {"1.2", "{'server_id': 'west'}, ", "", HCCL_E_PARA, "super_pod_list leaves out server_id"},
      {"1.2", "'42'", "'41'", HCCL_E_PARA, "server_list[0].device[1].super_device_id is '41'"},
      {kPod, "count': '3'", "count': '4'", HCCL_E_PARA, "group_list[0].device_count is '4'"},
      {kPod, "small", "large", HCCL_E_PARA, "group_list[0].instance_list[1].pod_name is 'large'"},
      {kLab, "'device',", "'host',", HCCL_E_PARA, "para_plane_nic_location is 'host'"},
      {kLab, "num': '2'", "num': '1'", HCCL_E_PARA, "group_list[0].server_num is '1'"},
      {"2.0", "count': 3", "count': 2", HCCL_E_PARA, "rank_count is '2'"},
      {"2.0", "layer': 1", "layer': 0", HCCL_E_PARA, "rank_list[1].level_list[1].net_layer is '0'"},
      {"2.0", "EID", "MAC", HCCL_E_PARA,
       "rank_list[2].level_list[0].rank_addr_list[0].addr_type is 'MAC'"}};
  for (const auto& [format, from, to, code, words] : kFaults) {
    EXPECT_TRUE(Fails(Edited(format, from, to).status(), code, "job.json: " + Quotes(words)));
  }
}

TEST(RankTable, ABadDeviceAddressIsOnlyAWarning) {
  for (const char* address : {"198.*.*.*", "0.0.0.0", "198.51.100.3"}) {
    const RankTable table = Edited("1.0", "198.51.100.2", address).value();
    ASSERT_EQ(table.warnings.size(), 1U);
    EXPECT_TRUE(table.warnings[0].starts_with(
        Quotes(absl::StrCat("server_list[1].device[0].device_ip is '", address))));
  }
}

TEST(RankTable, APodNameAndADeviceMakeARank) {
  const RankTable table = ParseRankTable(Sample(kPod), "job.json").value();
  EXPECT_EQ(RankOfIdentity(table, "large", 5).value(), 1U);
  EXPECT_EQ(RankOfIdentity(table, "small", -1).value(), 2U);
  EXPECT_EQ(RankOfIdentity(table, "1", 0).value(), 1U);
  EXPECT_TRUE(Fails(RankOfIdentity(table, "large", 0).status(), HCCL_E_PARA, "ASCEND_DEVICE_ID"));
  EXPECT_TRUE(Fails(RankOfIdentity(table, "3", 0).status(), HCCL_E_PARA, "from 0 to 2"));
}

TEST(RankTable, OnlyItsMeaningIdentifiesTheJob) {
  const auto job = [](const char* from, const char* to) {
    return RendezvousFromTable(Edited("1.0", from, to).value(), 0, {}).value().job;
  };
  EXPECT_EQ(job("\n", "\r\n"), job("'5'", "5"));
  EXPECT_NE(job("\n", "\r\n"), job("'5'", "6"));
}

TEST(RankTable, LoadingWaitsForAControllerToFinish) {
  using std::chrono_literals::operator""ms;
  const std::string path = absl::StrCat(testing::TempDir(), "hccl-", getpid());
  EXPECT_TRUE(Fails(LoadRankTable(path, kForever).status(), HCCL_E_INTERNAL, "No such file"));
  std::ofstream(path) << R"({"status": "initializing"})";
  EXPECT_TRUE(Fails(LoadRankTable(path, 1ms).status(), HCCL_E_INTERNAL, "\"initializing\""));
  std::ofstream(path + ".new") << Sample("1.0");
  std::thread controller([&] {
    std::this_thread::sleep_for(150ms);
    std::rename((path + ".new").c_str(), path.c_str());
  });
  EXPECT_TRUE(LoadRankTable(path, 60'000ms).ok());
  controller.join();
  unlink(path.c_str());
}

// Swaps one string, which may be a key, for another word. That mostly leaves well-formed JSON.
std::string SwapString(std::string text, const std::string& word, std::mt19937& random) {
  std::vector<size_t> quotes;
  for (size_t at = text.find('"'); at != text.npos; at = text.find('"', at + 1)) {
    quotes.push_back(at);
  }
  const size_t pair = random() % (quotes.size() / 2) * 2;
  return text.replace(quotes[pair], quotes[pair + 1] - quotes[pair] + 1, word);
}

void ExpectConsistent(const RankTable& table) {
  size_t listed = 0;
  for (uint32_t server = 0; server < table.servers.size(); ++server) {
    ASSERT_FALSE(table.servers[server].ranks.empty());
    for (const uint32_t rank : table.servers[server].ranks) {
      ASSERT_EQ(table.ranks.at(rank).server, server);
      ++listed;
    }
  }
  ASSERT_EQ(listed, table.ranks.size());
  ASSERT_EQ(table.ranks.at(0).server, 0U);
  const RendezvousSpec rendezvous = RendezvousFromTable(table, 0, {}).value_or(RendezvousSpec());
  EXPECT_FALSE(rendezvous.host.starts_with("198.51.100.")) << "a device's address";
}

TEST(RankTable, FuzzedTextGivesAConsistentTableOrAOneLineError) {
  std::vector<std::string> words = {"0",  "1",  "-1",   "4294967296", "1e999",     "null", "true",
                                    "[]", "{}", "[{}]", "''",         "'\\u0000'", "'\\n'"};
  for (const char* text : {"east", "::", "2.0", "1.2", "rank_id", "device_id", "server_id",
                           "server_list", "devices", "control_plane", "host_port"}) {
    words.push_back(absl::StrCat("'", text, "'"));
  }
  std::ranges::transform(words, words.begin(), Quotes);
  std::mt19937 random(1);
  for (const char* format : {"1.0", "1.2", "2.0", kPod, kLab}) {
    const std::string sample = Sample(format);
    int accepted = 0;
    for (int round = 0; round < 4000 && !HasFailure(); ++round) {
      const std::string text = round % 2 == 0
                                   ? Mutate(sample, words, random)
                                   : SwapString(sample, words[random() % words.size()], random);
      SCOPED_TRACE(text);
      const absl::StatusOr<RankTable> table = ParseRankTable(text, "job.json");
      accepted += table.ok();
      if (table.ok()) ExpectConsistent(*table);
      const std::string error(table.status().message());
      EXPECT_EQ(error.starts_with("rank table job.json: "), !table.ok());
      EXPECT_TRUE(std::ranges::none_of(error, absl::ascii_iscntrl));
    }
    EXPECT_TRUE(accepted > 100 && accepted < 3000) << format << " took " << accepted;
  }
}

}  // namespace
}  // namespace hcclx::bootstrap
