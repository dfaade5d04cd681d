// Memory ranges, windows and registrations. Peers can already map all device memory, so these calls
// keep HCCL's records and rules, and change no transfer.
#include <boost/icl/separate_interval_set.hpp>
#include <mutex>

#include "base/handle_table.h"
#include "hccl/hccl.h"
#include "hccl/hccl_ex.h"
#include "hcomm/api/boundary.h"
#include "hcomm/comm/lifecycle.h"

namespace hcclx::api {
namespace {

using Spans = boost::icl::separate_interval_set<uintptr_t>;
using Span = Spans::interval_type;
using boost::icl::contains;

Span SpanOf(const void* address, uint64_t bytes) {
  const auto start = reinterpret_cast<uintptr_t>(address);
  return Span::right_open(start, start + std::min(bytes, UINTPTR_MAX - start));
}

struct Registration {
  HcclComm comm;
  Span span;
  bool is_window;
};
using Registrations = HandleTable<Registration>;

// Ranges belong to the process, not to the communicator that declared them.
struct Ranges {
  std::mutex mutex;
  Spans declared;
  Spans active;
};

absl::Status CheckSpan(HcclComm comm, const void* address, uint64_t size) {
  HCCLX_RETURN_IF_ERROR(comm::FindComm(comm).status());
  HCCLX_REQUIRE(address);
  return size > 0 ? absl::OkStatus() : Error(HCCL_E_PARA, "size is 0");
}

absl::Status Insert(Spans& spans, Span span, const char* kind) {
  if (boost::icl::intersects(spans, span)) return Error(HCCL_E_PARA, "the memory overlaps ", kind);
  spans.add(span);
  return absl::OkStatus();
}

absl::StatusOr<Span> StartingAt(const Spans& spans, const void* address, const char* kind) {
  HCCLX_REQUIRE(address);
  const auto found = spans.find(SpanOf(address, 1));
  if (found != spans.end() && found->lower() == reinterpret_cast<uintptr_t>(address)) return *found;
  return Error(HCCL_E_PARA, "the address is not the start of ", kind);
}

// Also drops those of destroyed communicators.
void* Register(const Registration& added) {
  for (const auto& [handle, registration] : Registrations::All()) {
    if (!comm::Communicators::Find(registration->comm)) Registrations::Remove(handle);
  }
  return Registrations::Add(std::make_shared<Registration>(added));
}

absl::Status CheckRegistered(HcclComm comm, const void* handle) {
  HCCLX_RETURN_IF_ERROR(comm::FindComm(comm).status());
  HCCLX_REQUIRE(handle);
  const auto found = Registrations::Find(handle);
  if (found && found->comm == comm && !found->is_window) return absl::OkStatus();
  return Error(HCCL_E_PARA, "handle is not one that HcclCommRegister gave for this communicator");
}

}  // namespace

extern "C" {

HcclResult HcclCommSetMemoryRange(HcclComm comm, void* baseVirPtr, size_t size,
                                  size_t /*alignment*/, uint64_t /*flags*/) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_RETURN_IF_ERROR(CheckSpan(comm, baseVirPtr, size));
    auto& ranges = ProcessWide<Ranges>();
    const std::lock_guard lock(ranges.mutex);
    return Insert(ranges.declared, SpanOf(baseVirPtr, size), "a range that is already set");
  });
}

HcclResult HcclCommUnsetMemoryRange(HcclComm comm, void* baseVirPtr) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_RETURN_IF_ERROR(comm::FindComm(comm).status());
    auto& ranges = ProcessWide<Ranges>();
    const std::lock_guard lock(ranges.mutex);
    HCCLX_ASSIGN_OR_RETURN(const auto range,
                           StartingAt(ranges.declared, baseVirPtr, "a set range"));
    if (boost::icl::intersects(ranges.active, range)) {
      return Error(HCCL_E_PARA, "part of the range is active; call HcclCommDeactivateCommMemory");
    }
    ranges.declared.erase(range);
    return absl::OkStatus();
  });
}

HcclResult HcclCommActivateCommMemory(HcclComm comm, void* virPtr, size_t size, size_t /*offset*/,
                                      aclrtDrvMemHandle handle, uint64_t /*flags*/) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_RETURN_IF_ERROR(CheckSpan(comm, virPtr, size));
    HCCLX_REQUIRE(handle);
    auto& ranges = ProcessWide<Ranges>();
    const std::lock_guard lock(ranges.mutex);
    const Span block = SpanOf(virPtr, size);
    const auto range = ranges.declared.find(block);
    if (range == ranges.declared.end() || !contains(*range, block)) {
      return Error(HCCL_E_PARA, "the memory is in no range; call HcclCommSetMemoryRange first");
    }
    return Insert(ranges.active, block, "a block that is already active");
  });
}

HcclResult HcclCommDeactivateCommMemory(HcclComm comm, void* virPtr) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_RETURN_IF_ERROR(comm::FindComm(comm).status());
    auto& ranges = ProcessWide<Ranges>();
    const std::lock_guard lock(ranges.mutex);
    HCCLX_ASSIGN_OR_RETURN(const auto block, StartingAt(ranges.active, virPtr, "an active block"));
    ranges.active.erase(block);
    return absl::OkStatus();
  });
}

HcclResult HcclCommSymWinRegister(HcclComm comm, void* addr, uint64_t size,
                                  HcclCommSymWindow* winHandle, uint32_t flag) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(winHandle);
    HCCLX_RETURN_IF_ERROR(CheckSpan(comm, addr, size));
    if (flag != 1) return Error(HCCL_E_PARA, "flag is ", flag, "; a symmetric window has 1");
    *winHandle = Register({comm, SpanOf(addr, size), true});
    return absl::OkStatus();
  });
}

HcclResult HcclCommSymWinDeregister(HcclCommSymWindow winHandle) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(winHandle);
    const auto window = Registrations::Find(winHandle);
    if (window && window->is_window && comm::Communicators::Find(window->comm) &&
        Registrations::Remove(winHandle))
      return absl::OkStatus();
    return Error(HCCL_E_PARA, "winHandle is not a registered window");
  });
}

HcclResult HcclCommSymWinGet(HcclComm comm, void* ptr, size_t size, HcclCommSymWindow* winHandle,
                             size_t* offset) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(winHandle);
    HCCLX_REQUIRE(offset);
    HCCLX_RETURN_IF_ERROR(CheckSpan(comm, ptr, size));
    *winHandle = nullptr;
    *offset = 0;
    const Span wanted = SpanOf(ptr, size);
    for (const auto& [handle, window] : Registrations::All()) {
      if (window->comm != comm || !window->is_window || !contains(window->span, wanted)) continue;
      *winHandle = const_cast<void*>(handle);
      *offset = wanted.lower() - window->span.lower();
    }
    return absl::OkStatus();
  });
}

HcclResult HcclCommRegister(HcclComm comm, void* addr, uint64_t size, void** handle,
                            uint32_t /*flag*/) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(handle);
    HCCLX_RETURN_IF_ERROR(CheckSpan(comm, addr, size));
    *handle = Register({comm, SpanOf(addr, size), false});
    return absl::OkStatus();
  });
}

HcclResult HcclCommExchangeMem(HcclComm comm, void* handle, uint32_t* peerRanks,
                               uint32_t peerRankNum) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_RETURN_IF_ERROR(CheckRegistered(comm, handle));
    HCCLX_REQUIRE(peerRanks);
    HCCLX_ASSIGN_OR_RETURN(const auto communicator, comm::FindComm(comm));
    const uint32_t size = communicator->size();
    if (peerRankNum > 0 && *std::max_element(peerRanks, peerRanks + peerRankNum) < size) {
      return absl::OkStatus();
    }
    return Error(HCCL_E_PARA, "peerRanks must list at least one rank, and only ranks below ", size);
  });
}

HcclResult HcclCommDeregister(HcclComm comm, void* handle) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_RETURN_IF_ERROR(CheckRegistered(comm, handle));
    Registrations::Remove(handle);
    return absl::OkStatus();
  });
}

// HCCL documents a successful no-op for hardware without a backup NIC.
HcclResult HcclCommWorkingDevNicSet(HcclComm comm, uint32_t* /*ranks*/, bool* /*useBackup*/,
                                    uint32_t /*nRanks*/) {
  return HcclCall(__func__, [&] { return comm::FindComm(comm).status(); });
}

}  // extern "C"
}  // namespace hcclx::api
