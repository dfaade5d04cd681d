#include "transport/ucx/context.h"

#include <ifaddrs.h>
#include <netdb.h>

#include <cstdio>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/log.h"
#include "base/variable.h"
#include "device/memory/allocations.h"
#include "device/memory/arena.h"

namespace hcclx::transport::ucx {
namespace {

constexpr size_t kTcpFragment = 256 << 10;
constexpr size_t kRoomForHeaders = 256;
constexpr size_t kSmallestForHugePages = 256 << 10;

// Empty if no interface has that address.
std::string InterfaceWith(const std::string& ip) {
  if (absl::StartsWith(ip, "127.")) return "lo";
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return "";
  const absl::Cleanup release = [&] { freeifaddrs(first); };
  for (const ifaddrs* item = first; item != nullptr; item = item->ifa_next) {
    char text[NI_MAXHOST] = {};
    if (item->ifa_addr != nullptr &&
        getnameinfo(item->ifa_addr, sizeof(sockaddr_in6), text, sizeof(text), nullptr, 0,
                    NI_NUMERICHOST) == 0 &&
        ip == text) {
      return item->ifa_name;
    }
  }
  return "";
}

}  // namespace

absl::StatusOr<Context::Handle> Context::Open(const Options& options) {
  constexpr char kFix[] = "check UCX_TLS and UCX_NET_DEVICES against ucx_info -d";
  ucp_config_t* config = nullptr;
  HCCLX_RETURN_IF_ERROR(ToStatus(api.ucp_config_read(nullptr, nullptr, &config),
                                 "read its settings", "check the UCX_* variables"));
  const absl::Cleanup release = [&] { api.ucp_config_release(config); };
  for (const auto& [name, value] : options) {
    HCCLX_RETURN_IF_ERROR(
        ToStatus(api.ucp_config_modify(config, name.c_str(), value.c_str()), "set " + name));
  }
  const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                               .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  HCCLX_RETURN_IF_ERROR(ToStatus(
      api.ucp_init_version(1, api.minor_version, &params, config, &context), "start", kFix));
  return Handle(context, api.ucp_cleanup);
}

// UCP tells what it would use only as text, in lines such as "# resource 1 : ... tcp/eth0". A
// context with no worker listens nowhere.
absl::StatusOr<Context::Layers> Context::FindLayers(const Options& options) {
  HCCLX_ASSIGN_OR_RETURN(const Handle context, Open(options));
  char* text = nullptr;
  size_t length = 0;
  FILE* stream = open_memstream(&text, &length);
  if (stream == nullptr) return SystemError("cannot list UCX's layers");
  api.ucp_context_print_info(context.get(), stream);
  std::ignore = std::fclose(stream);
  const absl::Cleanup release = [&] { std::free(text); };
  Layers layers;
  std::set<std::string> rdma_devices;
  for (const absl::string_view line : absl::StrSplit(absl::string_view(text, length), '\n')) {
    if (!absl::StrContains(line, " resource ")) continue;
    const std::pair<std::string, std::string> resource =
        absl::StrSplit(line.substr(line.rfind(' ') + 1), '/');
    const auto& [layer, device] = resource;
    layers.names.insert(layer);
    // Such a device is named with its port, as in mlx5_0:1.
    if (layer != "tcp" && absl::StrContains(device, ':') && rdma_devices.insert(device).second)
      layers.rdma_devices += device + ",";
  }
  return layers;
}

// UCX warns of an option for a layer that it does not use.
void Context::AddLayerOptions(const Layers& layers, Options& options) {
  const auto set = [&](const char* prefix, const char* name, const std::string& value) {
    constexpr unsigned kFirstWithPrefixes = 17;
    options[absl::StrCat(api.minor_version >= kFirstWithPrefixes ? prefix : "", name)] = value;
  };
  // Without these two, UCX leaves a layer out of endpoints that can be closed by force.
  if (layers.shared_memory()) options.emplace("MM_ERROR_HANDLING", "y");
  if (layers.Has("cma")) set("CMA_", "MEMORY_INVALIDATE", "y");
  if (layers.Has("tcp")) {
    set("TCP_", "CONN_NB", "y");
    set("TCP_", "TX_SEG_SIZE", absl::StrCat(kSmallFragment + kRoomForHeaders));
    set("TCP_", "RX_SEG_SIZE", absl::StrCat(kTcpFragment + kRoomForHeaders));
  }
}

absl::StatusOr<std::unique_ptr<Context>> Context::Create(const std::string& ip) {
  Options options = {
      // No peer writes to this rank's memory.
      {"RNDV_SCHEME", "get_zcopy"},
      // Fragments stay in order, and small ones need no registration.
      {"MAX_EAGER_RAILS", "1"},
      {"ZCOPY_THRESH", absl::StrCat(kSmallFragment + kRoomForHeaders / 2)},
      // That cache patches munmap in the whole process, and would still miss what the pool frees.
      {"RCACHE_ENABLE", "n"},
      // Each link's socket tells of a peer that has gone.
      {"KEEPALIVE_INTERVAL", "inf"}};
  HCCLX_ASSIGN_OR_RETURN(Layers layers, FindLayers(options));
  if (!Variable("UCX_NET_DEVICES") && layers.Has("tcp")) {
    const std::string interface = InterfaceWith(ip);
    if (interface.empty()) {
      return Error(HCCL_E_PARA, "no interface has this rank's address, ", ip,
                   ", so UCX cannot follow it; set UCX_NET_DEVICES");
    }
    options["NET_DEVICES"] = layers.rdma_devices + interface;
  }
  AddLayerOptions(layers, options);
  constexpr unsigned kLastWithVerbsCache = 15;
  if (layers.rdma() && api.minor_version <= kLastWithVerbsCache)
    options.emplace("REG_METHODS", "direct");
  HCCLX_ASSIGN_OR_RETURN(Handle context, Open(options));
  Log(LogLevel::kInfo, "UCX ", api.ucp_get_version_string(), " has the layers ",
      absl::StrJoin(layers.names, ", "));
  return std::unique_ptr<Context>(new Context(std::move(context), std::move(layers)));
}

Route Context::RouteTo(bool same_host, bool readable) const {
  if (same_host && layers_.shared_memory()) return {.reads = readable && layers_.Has("cma")};
  if (layers_.rdma()) return {.reads = true, .needs_registration = true};
  return {.fragment_bytes = kTcpFragment};
}

absl::StatusOr<Registration> Context::Register(std::span<const std::byte> memory) {
  if (!layers_.rdma()) return Registration();
  const ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                     UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                       .address = const_cast<std::byte*>(memory.data()),
                                       .length = memory.size(),
                                       .memory_type = UCS_MEMORY_TYPE_HOST};
  ucp_mem_h handle = nullptr;
  HCCLX_RETURN_IF_ERROR(
      ToStatus(api.ucp_mem_map(get(), &params, &handle), "register memory", "raise ulimit -l"));
  return Registration(handle, [this](ucp_mem_h mapped) { api.ucp_mem_unmap(get(), mapped); });
}

// The pool is a sparse file of twice the machine's memory, so it cannot be pinned whole.
Registration Context::RegistrationOf(std::span<const std::byte> memory) {
  if (!layers_.rdma() && !layers_.Has("cma")) return nullptr;
  // A part that ArenaDetach has moved is no longer on the pages that were registered.
  if (!device::ArenaOffsetOf(memory.data(), memory.size())) return nullptr;
  // After this check the thread knows the allocation, so RetainBuffer gives its owner itself.
  if (!device::CheckBuffer("a payload", memory.data(), memory.size()).ok()) return nullptr;
  const std::span<const std::byte> whole = device::AllocationAround(memory.data());
  if (whole.empty() || std::to_address(memory.end()) > std::to_address(whole.end())) return nullptr;
  Allocation& allocation = allocations_[whole.data()];
  if (allocation.owner.expired()) {
    Log(LogLevel::kDebug, "UCX prepares an allocation of ", whole.size(), " bytes");
    // process_vm_readv pins each page for each read, which for small ones adds a fifth to its time.
    if (layers_.Has("cma") && whole.size() >= kSmallestForHugePages)
      device::ArenaUseHugePages(whole);
    const absl::StatusOr<Registration> registration = Register(whole);
    if (!registration.ok())
      WarnOnce(absl::StrCat(registration.status().message(), ". Payloads are copied instead"));
    allocation = {device::RetainBuffer(memory.data(), 1), registration.value_or(nullptr)};
  }
  return allocation.registration;
}

void Context::DropFreed() {
  std::erase_if(allocations_, [](const auto& entry) { return entry.second.owner.expired(); });
}

}  // namespace hcclx::transport::ucx
