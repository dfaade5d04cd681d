// What a program can ask of a communicator, or tell it, outside its operators.
#include <cstring>

#include "base/text.h"
#include "hccl/hcclx.h"
#include "hcomm/api/comm_call.h"

namespace hcclx::api {
namespace {

// A thread with no device finds the name on any.
absl::StatusOr<HcclComm> FindByName(const char* name) {
  const absl::StatusOr<int32_t> device = context::CurrentDevice();
  for (const auto& [handle, comm] : comm::Communicators::All()) {
    if (comm->name() == name && (!device.ok() || comm->context()->device == *device)) {
      return const_cast<HcclComm>(handle);
    }
  }
  return Error(HCCL_E_PARA, "the current device has no communicator named ", Quoted(name));
}

// Runs a call that has one result, which `read` finds.
template <typename T, typename Read>
HcclResult Query(const char* function, HcclComm comm, T* result, Read read) {
  return OnComm(function, comm, [&](Communicator& communicator) {
    HCCLX_REQUIRE(result);
    return Assign(*result, absl::StatusOr<T>(std::invoke(read, communicator)));
  });
}

void CopyText(const std::string& text, void* to, size_t capacity) {
  char* characters = static_cast<char*>(to);
  characters[text.copy(characters, capacity - 1)] = '\0';
}

}  // namespace

extern "C" {

HcclResult HcclGetRankSize(HcclComm comm, uint32_t* rankSize) {
  return Query(__func__, comm, rankSize, &Communicator::size);
}

HcclResult HcclGetRankId(HcclComm comm, uint32_t* rank) {
  return Query(__func__, comm, rank, &Communicator::rank);
}

HcclResult HcclxCommGetLastAlgorithm(HcclComm comm, const char** name) {
  return Query(__func__, comm, name, &Communicator::last_algorithm);
}

HcclResult HcclxProbe(HcclComm comm, uint32_t tag, int32_t* srcRank) {
  return Query(__func__, comm, srcRank, [&](Communicator& found) { return found.Probe(tag); });
}

HcclResult HcclxCommGetBytesSent(HcclComm comm, const char* transport, uint64_t* bytes) {
  return Query(__func__, comm, bytes, [&](Communicator& found) -> absl::StatusOr<uint64_t> {
    HCCLX_REQUIRE(transport);
    std::string names;
    for (const transport::Traits& known : transport::kAllTraits) {
      if (std::strcmp(known.name, transport) == 0) return found.PayloadSentOver(transport);
      absl::StrAppend(&names, known.name, ", ");
    }
    if (std::strcmp(transport, "all") == 0) return found.PayloadSentOver("");
    return Error(HCCL_E_PARA, "transport is ", Quoted(transport), "; it must be ", names, "or all");
  });
}

HcclResult HcclGetCommAsyncError(HcclComm comm, HcclResult* asyncError) {
  return Query(__func__, comm, asyncError, [](Communicator& found) -> absl::StatusOr<HcclResult> {
    absl::Status error;
    HCCLX_RETURN_IF_ERROR(found.GetAsyncError(error));
    if (!error.ok()) RememberError("HcclGetCommAsyncError", error);
    return HcclCodeOf(error);
  });
}

HcclResult HcclGetCommName(HcclComm comm, char* commName) {
  return OnComm(__func__, comm, [&](Communicator& communicator) {
    HCCLX_REQUIRE(commName);
    CopyText(communicator.name(), commName, COMM_NAME_MAX_LENGTH);
    return absl::OkStatus();
  });
}

HcclResult HcclCommGetHandleWithName(const char* commName, HcclComm* comm) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(commName);
    HCCLX_REQUIRE(comm);
    return Assign(*comm, FindByName(commName));
  });
}

HcclResult HcclCommGetStatus(const char* commName, HcclCommStatus* status) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(commName);
    HCCLX_REQUIRE(status);
    HCCLX_ASSIGN_OR_RETURN(HcclComm comm, FindByName(commName));
    HCCLX_ASSIGN_OR_RETURN(const auto communicator, comm::FindComm(comm));
    absl::Status error;
    HCCLX_RETURN_IF_ERROR(communicator->GetAsyncError(error));
    *status = error.ok() ? HCCL_COMM_STATUS_READY : HCCL_COMM_STATUS_INVALID;
    if (communicator->suspended()) *status = HCCL_COMM_STATUS_SUSPENDING;
    return absl::OkStatus();
  });
}

HcclResult HcclConfigGetInfo(HcclComm comm, HcclConfigType cfgType, uint32_t infoLen, void* info) {
  return OnComm(__func__, comm, [&](Communicator& communicator) {
    HCCLX_REQUIRE(info);
    constexpr HcclOpExpansionMode kMode = HCCL_OP_EXPANSION_MODE_HOST;
    if (cfgType == HCCL_CONFIG_TYPE_OP_EXPANSION_MODE && infoLen == sizeof(kMode)) {
      std::memcpy(info, &kMode, sizeof(kMode));
    } else if (cfgType == HCCL_CONFIG_TYPE_HCCL_ALGO && infoLen >= HCCL_COMM_ALGO_MAX_LENGTH) {
      CopyText(communicator.config().algo_text, info, infoLen);
    } else {
      return Error(HCCL_E_PARA, "cfgType is ", cfgType, " and infoLen ", infoLen,
                   "; the expansion mode (0) takes 4 bytes, and the algorithm (1) at least 1600");
    }
    return absl::OkStatus();
  });
}

HcclResult HcclSetConfig(HcclConfig config, HcclConfigValue configValue) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(const config::Settings settings, config::ReadSettings());
    if (config != HCCL_DETERMINISTIC || settings.determinism) return absl::OkStatus();
    if (configValue.value < 0 || configValue.value > 2) {
      return Error(HCCL_E_PARA, "determinism is 0, 1 or 2, not ", configValue.value);
    }
    config::process_determinism = static_cast<config::Determinism>(configValue.value);
    return absl::OkStatus();
  });
}

HcclResult HcclGetConfig(HcclConfig config, HcclConfigValue* configValue) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(configValue);
    HCCLX_ASSIGN_OR_RETURN(const config::Settings settings, config::ReadSettings());
    if (config == HCCL_DETERMINISTIC) {
      configValue->value =
          static_cast<int32_t>(settings.determinism.value_or(config::process_determinism));
    }
    return absl::OkStatus();
  });
}

uint32_t HcclGetCommConfigCapability(void) { return HCCL_COMM_CONFIG_RESERVED; }

HcclResult HcclxCommAbort(HcclComm comm) {
  return OnComm(__func__, comm, [&](Communicator& communicator) { return communicator.Abort(); });
}

HcclResult HcclxCommSetExecTimeout(HcclComm comm, int64_t timeoutMs) {
  return OnComm(__func__, comm, [&](Communicator& communicator) {
    if (timeoutMs < 0) return Error(HCCL_E_PARA, "timeoutMs is ", timeoutMs, "; 0 is no limit");
    // A longer time would overflow the clock.
    constexpr int64_t kLongest = int64_t{INT32_MAX} * 1000;
    const bool endless = timeoutMs == 0 || timeoutMs > kLongest;
    return communicator.SetExecTimeout(endless ? kForever : std::chrono::milliseconds(timeoutMs));
  });
}

HcclResult HcclxHostBarrier(HcclComm comm, int32_t timeoutMs) {
  return OnComm(__func__, comm, [&](Communicator& communicator) {
    if (timeoutMs < -1) return Error(HCCL_E_PARA, "timeoutMs is ", timeoutMs, ", below -1");
    return communicator.HostBarrier(timeoutMs);
  });
}

const char* HcclGetErrorString(HcclResult code) {
  static constexpr const char* kTexts[] = {"success",
                                           "invalid parameter",
                                           "null pointer",
                                           "memory error",
                                           "internal error",
                                           "not supported",
                                           "not found",
                                           "resource unavailable",
                                           "a system call failed",
                                           "timed out",
                                           "cannot open a file",
                                           "cannot connect over TCP",
                                           "cannot connect over RoCE",
                                           "a TCP transfer failed",
                                           "a RoCE transfer failed",
                                           "runtime error",
                                           "driver error",
                                           "profiling error",
                                           "CCE error",
                                           "network error",
                                           "try again",
                                           "a remote rank failed",
                                           "the communicator is suspended",
                                           "retrying the operator failed",
                                           "out of memory"};
  static_assert(std::size(kTexts) == HCCL_E_OOM + 1);
  if (code == HCCL_E_IN_STATUS) return "the communicator is in an error state";
  return static_cast<size_t>(code) < std::size(kTexts) ? kTexts[code] : "unknown error";
}

}  // extern "C"
}  // namespace hcclx::api
