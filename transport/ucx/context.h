// A rank's UCP context: the layers that it has, and the memory that it has registered.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>

#include "transport/ucx/api.h"

namespace hcclx::transport::ucx {

// The payload that fits one segment of UCX's shared-memory and RDMA layers.
inline constexpr size_t kSmallFragment = 8 << 10;

// How payloads travel best to one peer. UCX chooses the layer itself, so a wrong guess here costs
// only speed.
struct Route {
  size_t fragment_bytes = kSmallFragment;  // UCX would reassemble more in a buffer of its own.
  bool reads = false;                      // The receiver can read the sender's memory.
  bool needs_registration = false;
};

using Registration = std::shared_ptr<ucp_mem>;

// One thread uses it at a time.
class Context {
 public:
  // UCX's TCP layer listens only on the interface that has `ip`.
  static absl::StatusOr<std::unique_ptr<Context>> Create(const std::string& ip);

  ucp_context_h get() const { return context_.get(); }
  // `readable` says that the kernel lets the peer read this process's memory.
  Route RouteTo(bool same_host, bool readable) const;

  // Null where no layer needs one.
  absl::StatusOr<Registration> Register(std::span<const std::byte> memory);
  // That of the allocation around `memory`, made at its first use. Null for other memory.
  Registration RegistrationOf(std::span<const std::byte> memory);
  // Unpins the allocations that have been freed.
  void DropFreed();
  void DropAll() { allocations_.clear(); }

 private:
  using Handle = std::unique_ptr<ucp_context, void (*)(ucp_context_h)>;
  using Options = std::map<std::string, std::string>;

  struct Layers {
    std::set<std::string> names;
    std::string rdma_devices;  // Each is followed by a comma.

    bool Has(const char* name) const { return names.contains(name); }
    bool shared_memory() const { return Has("posix") || Has("sysv"); }
    bool rdma() const { return !rdma_devices.empty(); }
  };
  struct Allocation {
    std::weak_ptr<const void> owner;
    Registration registration;
  };

  Context(Handle context, Layers layers)
      : context_(std::move(context)), layers_(std::move(layers)) {}

  static absl::StatusOr<Handle> Open(const Options& options);
  static absl::StatusOr<Layers> FindLayers(const Options& options);
  static void AddLayerOptions(const Layers& layers, Options& options);

  const Handle context_;
  const Layers layers_;
  std::map<const std::byte*, Allocation> allocations_;
};

}  // namespace hcclx::transport::ucx
