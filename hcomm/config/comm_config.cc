#include "hcomm/config/comm_config.h"

#include <cstddef>
#include <cstring>

#include "hccl/hccl_comm.h"

namespace hcclx::config {
namespace {

constexpr uint32_t kUnset = HCCL_COMM_BUFFSIZE_CONFIG_NOT_SET;

struct Header {
  size_t size;
  uint32_t magic;
  uint32_t version;
};

// The defaults, overwritten by the fields that both the caller's size and its version cover.
absl::StatusOr<HcclCommConfig> Upgraded(const HcclCommConfig& given) {
  // Where each field ends, and the version that added it.
  static constexpr std::pair<size_t, uint32_t> kFields[] = {
      {offsetof(HcclCommConfig, hcclDeterministic), 1},
      {offsetof(HcclCommConfig, hcclCommName), 1},
      {offsetof(HcclCommConfig, hcclUdi), 2},
      {offsetof(HcclCommConfig, hcclRdmaServiceLevel), 5},
      {offsetof(HcclCommConfig, hcclWorldRankID), 5},
      {offsetof(HcclCommConfig, aclGraphZeroCopyEnable) + 1, 7},
      {offsetof(HcclCommConfig, hcclAlgo), 8},
      {offsetof(HcclCommConfig, hcclRetryEnable), 8},
      {offsetof(HcclCommConfig, hcclSymWinMaxMemSizePerRank), 10}};
  Header header{};
  std::memcpy(&header, &given, sizeof(header));
  if (header.magic != HCCL_COMM_CONFIG_MAGIC_WORD) {
    return Error(HCCL_E_PARA, "the config has a wrong magic word; start from HcclCommConfigInit");
  }
  size_t known = 0;
  for (const auto& [end, version] : kFields) {
    if (end <= header.size && version <= header.version) known = end;
  }
  HcclCommConfig config{};
  HcclCommConfigInit(&config);
  std::memcpy(&config, &given, known);
  return config;
}

absl::Status CheckAtMost(const char* field, uint32_t value, uint32_t most) {
  if (value <= most || value == kUnset) return absl::OkStatus();
  return Error(HCCL_E_PARA, "config field ", field, " is ", value, "; it must be 0 to ", most);
}

template <size_t kBytes>
absl::StatusOr<std::string> TextOf(const char* field, const char (&text)[kBytes]) {
  if (strnlen(text, kBytes) < kBytes) return text;
  return Error(HCCL_E_PARA, "config field ", field, " has no NUL within its ", kBytes, " bytes");
}

// Of these, the RDMA, zero-copy and QoS fields have no effect here.
absl::Status CheckRanges(const HcclCommConfig& config) {
  if (config.hcclBufferSize == 0) {
    return Error(HCCL_E_PARA, "config field hcclBufferSize is 0; it must be at least 1 (MB)");
  }
  if (config.hcclExecTimeOut < HCCL_COMM_EXECTIMEOUT_CONFIG_NOT_SET) {
    return Error(HCCL_E_PARA, "config field hcclExecTimeOut is ", config.hcclExecTimeOut,
                 "; it must be a number of seconds, or 0 for no limit");
  }
  if (config.hcclRdmaTrafficClass != kUnset && config.hcclRdmaTrafficClass % 4 != 0) {
    return Error(HCCL_E_PARA, "config field hcclRdmaTrafficClass is ", config.hcclRdmaTrafficClass,
                 "; it must be a multiple of 4");
  }
  absl::Status status = CheckAtMost("hcclDeterministic", config.hcclDeterministic, 2);
  status.Update(CheckAtMost("hcclRdmaTrafficClass", config.hcclRdmaTrafficClass, 255));
  status.Update(CheckAtMost("hcclRdmaServiceLevel", config.hcclRdmaServiceLevel, 7));
  status.Update(CheckAtMost("aclGraphZeroCopyEnable", config.aclGraphZeroCopyEnable, 1));
  status.Update(CheckAtMost("hcclQos", config.hcclQos, 7));
  return status;
}

}  // namespace

absl::Status ApplyConfig(const HcclCommConfig& given, CommConfig& config) {
  HCCLX_ASSIGN_OR_RETURN(const HcclCommConfig full, Upgraded(given));
  HCCLX_RETURN_IF_ERROR(CheckRanges(full));
  HCCLX_ASSIGN_OR_RETURN(config.name, TextOf("hcclCommName", full.hcclCommName));
  if (full.hcclBufferSize != kUnset) config.buffer_bytes = uint64_t{full.hcclBufferSize} << 20;
  if (full.hcclDeterministic != kUnset) {
    config.determinism = static_cast<Determinism>(full.hcclDeterministic);
  }
  if (full.hcclExecTimeOut >= 0) {
    config.exec_timeout =
        full.hcclExecTimeOut == 0 ? kForever : std::chrono::seconds(full.hcclExecTimeOut);
  }
  HCCLX_ASSIGN_OR_RETURN(const std::string algo, TextOf("hcclAlgo", full.hcclAlgo));
  if (algo.empty()) return absl::OkStatus();
  const absl::StatusOr<AlgoChoice> choice = ParseAlgoChoice(algo);
  if (!choice.ok()) {
    return Error(HCCL_E_PARA, "config field hcclAlgo: ", choice.status().message());
  }
  config.algo = *choice;
  config.algo_text = algo;
  return absl::OkStatus();
}

absl::StatusOr<CommConfig> ReadCommConfig(const HcclCommConfig* given) {
  CommConfig config;
  HCCLX_ASSIGN_OR_RETURN(static_cast<Settings&>(config), ReadSettings());
  if (given != nullptr) HCCLX_RETURN_IF_ERROR(ApplyConfig(*given, config));
  return config;
}

}  // namespace hcclx::config
