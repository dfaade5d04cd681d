// The context manager, for plugins.

#include "hccl/hcclx_context.h"
#include "base/handle_table.h"
#include "hcomm/api/boundary.h"
#include "hcomm/context/context_manager.h"

namespace hcclx::api {
namespace {

// Keeps any error text that the function leaves, which says more than its code.
std::function<absl::Status()> AsStatus(const char* name, HcclResult (*function)(void*),
                                       void* argument) {
  return [=]() -> absl::Status {
    const std::string before = PeekRecentError();
    const HcclResult result = function == nullptr ? HCCL_SUCCESS : function(argument);
    if (result == HCCL_SUCCESS) return absl::OkStatus();
    const std::string after = PeekRecentError();
    return Error(result, name, " failed with code ", static_cast<int>(result),
                 after == before || after.empty() ? "" : ": " + after);
  };
}

absl::Status UnknownManager() {
  return Error(HCCL_E_PARA,
               "the context manager was never created in this process, or has been destroyed");
}

}  // namespace

extern "C" {

HcclResult HcclxContextManagerCreate(HcclxContextManager* manager) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(manager);
    *manager =
        HandleTable<context::ContextManager>::Add(std::make_shared<context::ContextManager>());
    return absl::OkStatus();
  });
}

HcclResult HcclxContextManagerInitialize(HcclxContextManager manager, HcclResult (*acquire)(void*),
                                         HcclResult (*release)(void*), void* argument) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(manager);
    const auto found = HandleTable<context::ContextManager>::Find(manager);
    if (!found) return UnknownManager();
    return found->Initialize(AsStatus("acquire", acquire, argument),
                             AsStatus("release", release, argument));
  });
}

HcclResult HcclxContextManagerFinalize(HcclxContextManager manager) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(manager);
    const auto found = HandleTable<context::ContextManager>::Find(manager);
    return found ? found->Finalize() : UnknownManager();
  });
}

HcclResult HcclxContextManagerDestroy(HcclxContextManager manager) {
  return HcclCall(__func__, [&]() -> absl::Status {
    if (manager == nullptr) return absl::OkStatus();
    const auto removed = HandleTable<context::ContextManager>::Remove(manager);
    return removed ? removed->FinalizeAll() : UnknownManager();
  });
}

void HcclxSetRecentErrMsg(const char* message) {
  HcclCall(__func__, [&] {
    SetRecentError(message == nullptr ? "" : message);
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace hcclx::api
