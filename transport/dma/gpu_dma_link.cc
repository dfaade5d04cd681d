// The dma link of a GPU. Its descriptors say where each payload is.
//
// Whether another process can open our GPU memory shows only when it tries: its GPU may lack peer
// access, or it may not see ours. So messages offer it a probe until it has answered, and unless
// the answer is yes, payloads are staged in the host's shared memory. So are those for which the
// GPU has no room.
#include "transport/transport.h"

#include <bit>
#include <cstring>
#include <utility>

#include "base/log.h"
#include "device/memory/arena.h"
#include "device/memory/gpu_imports.h"
#include "device/memory/gpu_memory.h"
#include "transport/dma/shm_link.h"

namespace hcclx::transport {
namespace {

// A slot on the GPU has this size or a whole tile's. Blocks that it outgrew step by step would pile
// up, because returning one to the driver waits for all work on the GPU.
constexpr size_t kSmallSlot = 64 << 10;
constexpr Duration kRetryFullGpuAfter = std::chrono::seconds(10);
// As the id of an address, it says that the offset is in the sender's arena.
constexpr uint64_t kOnHost = UINT64_MAX;

// Even a staged payload counts as zero-copy: a slot on a GPU, unlike one in a memfd, ends with its
// owner.
class GpuDmaLink final : public ShmLink {
 public:
  GpuDmaLink(LinkConnector& connector, const LinkSpec& spec)
      : ShmLink(connector, spec, kPage), gpu_(*spec.gpu), peer_process_(spec.peer.process) {}

  bool Send(const Signature& signature, std::span<const std::byte> data,
            const ZeroCopy& zero_copy) override {
    if (!NextDescriptorIsFree()) return false;
    Addresses addresses;
    if (!data.empty()) {
      // A GPU's memory cannot be taken back from a process that has stopped while writing it.
      if (zero_copy.reply != nullptr && BetweenThreads()) {
        addresses.reply = PlaceOf(zero_copy.reply, data.size());
      } else if (zero_copy.reply != nullptr && !std::exchange(logged_unwritable_, true)) {
        Log(LogLevel::kDebug, "rank ", spec_.peer.rank,
            " of the job is another process, so its sums come back through a slot");
      }
      if (zero_copy.data && PeerReachesGpu()) addresses.data = PlaceOf(data.data(), data.size());
      if (addresses.data.id != 0) FreeHostSlots();
      if (addresses.data.id == 0) {
        if (zero_copy.data && !std::exchange(logged_staging_, true)) {
          Log(LogLevel::kDebug, "rank ", spec_.peer.rank,
              " of the job cannot map a send buffer, so the data is staged");
        }
        std::byte* slot = Reserve(data.size());
        if (slot == nullptr || !Check(gpu_.Copy(slot, data.data(), data.size()))) return false;
        addresses.data = TakeReservedSlot();
      }
    }
    if (failed()) return false;
    Publish(signature, data.size(), addresses);
    return true;
  }

  // The first free slot is used, so that the others rarely need to exist.
  std::byte* Reserve(size_t bytes) override {
    if (!NextDescriptorIsFree()) return nullptr;
    if (bytes == 0) return next_descriptor().data.data();
    reserved_ = std::ranges::find_if(slots_, [&](const Slot& slot) { return Released(slot.user); });
    if (reserved_ == slots_.end()) return nullptr;
    const size_t room =
        bytes > kSmallSlot ? spec_.slot_bytes : std::min(kSmallSlot, spec_.slot_bytes);
    if (PeerReachesGpu() && FitOnGpu(reserved_->on_gpu, room)) {
      FreeHostSlots();
      reserved_->remote_address = PlaceOf(reserved_->on_gpu.data(), bytes);
      return failed() ? nullptr : reserved_->on_gpu.data();
    }
    if (!Check(reserved_->on_host.Fit(device::HostDevice(), bytes))) return nullptr;
    std::byte* const slot = reserved_->on_host.data();
    reserved_->remote_address =
        BetweenThreads()
            ? PlaceOf(slot, bytes)
            : device::GpuIpcAddress{.id = kOnHost,
                                    .offset = device::ArenaOffsetOf(slot, bytes).value_or(0)};
    return slot;
  }

  void Commit(const Signature& signature, size_t bytes, bool replied) override {
    Publish(signature, bytes,
            {.data = replied || bytes == 0 ? device::GpuIpcAddress() : TakeReservedSlot()});
  }

  const Message* Peek(const Signature& /*expected*/, std::span<std::byte> /*into*/) override {
    const Descriptor* descriptor = failed() ? nullptr : PeekDescriptor();
    if (descriptor == nullptr) return nullptr;
    Addresses addresses;
    std::memcpy(&addresses, descriptor->data.data(), sizeof(addresses));
    if (addresses.probe.id != 0 && AnswerOf(side_) == Answer::kNone) AnswerProbe(addresses.probe);
    message_ = {.signature = descriptor->signature,
                .bytes = descriptor->bytes,
                .data = AddressOf(addresses.data, descriptor->bytes, open_data_),
                .reply = AddressOf(addresses.reply, descriptor->bytes, open_reply_),
                .zero_copy = addresses.data.id != 0};
    if (descriptor->bytes == 0) message_.data = descriptor->data.data();
    return failed() ? nullptr : &message_;
  }

  void Release(bool /*replied*/) override {
    open_data_ = open_reply_ = nullptr;
    ReleaseDescriptor();
  }

  bool RevokePeerAccess() override {
    open_data_ = open_reply_ = nullptr;
    return ShmLink::RevokePeerAccess();
  }

  // Another process only reads, from blocks that last while it has them open.
  bool DetachPeer() override { return detached_ = !BetweenThreads(); }

 private:
  // A descriptor's contents.
  struct Addresses {
    device::GpuIpcAddress data;
    device::GpuIpcAddress reply;
    device::GpuIpcAddress probe;
  };
  static_assert(sizeof(Addresses) <= kInlineBytes);

  enum class Answer : uint8_t { kNone, kOpens, kCannotOpen };

  struct Slot {
    device::DeviceBuffer on_gpu;
    device::DeviceBuffer on_host;
    device::GpuIpcAddress remote_address;
    uint64_t user = 0;  // The number of the last message staged here.
  };

  bool BetweenThreads() const { return resources_.peer_arena == nullptr; }

  // What that end says of the other's GPU memory.
  std::atomic<Answer>& AnswerOf(size_t side) const {
    return reinterpret_cast<std::atomic<Answer>*>(resources_.memory->data() + kControlBytes)[side];
  }

  bool PeerReachesGpu() const { return BetweenThreads() || AnswerOf(1 - side_) == Answer::kOpens; }

  device::GpuIpcAddress Probe() {
    if (BetweenThreads() || AnswerOf(1 - side_) != Answer::kNone || !FitOnGpu(probe_, 1)) return {};
    const absl::StatusOr<device::GpuIpcAddress> place =
        device::ShareGpuMemory(gpu_, probe_.data(), 1);
    if (!place.ok()) WarnOfStagingOnHost(place.status());
    return place.value_or(device::GpuIpcAddress());
  }

  void AnswerProbe(const device::GpuIpcAddress& probe) {
    const absl::StatusOr<std::shared_ptr<std::byte>> opened = Import(probe, 1);
    if (!opened.ok()) WarnOfStagingOnHost(opened.status());
    AnswerOf(side_) = opened.value_or(nullptr) == nullptr ? Answer::kCannotOpen : Answer::kOpens;
  }

  static void WarnOfStagingOnHost(const absl::Status& cause) {
    WarnOnce(absl::StrCat(cause.message(), "; data between such ranks goes through the host, ",
                          "which is slower. If their GPUs have peer access, make every rank's ",
                          "GPU visible to the others, as Slurm's --gpus-per-node does"));
  }

  // Those of the first messages. While the GPU is full they are still needed.
  void FreeHostSlots() {
    for (Slot& slot : slots_) {
      if (!full_until_ && slot.on_host.data() != nullptr && Released(slot.user)) slot.on_host = {};
    }
  }

  bool FitOnGpu(device::DeviceBuffer& buffer, size_t bytes) {
    if (buffer.bytes() >= bytes) return true;
    if (full_until_ && Clock::now() < *full_until_) return false;
    const absl::Status fitted = buffer.Fit(gpu_, bytes);
    full_until_ = fitted.ok() ? std::nullopt : std::optional(After(kRetryFullGpuAfter));
    if (!fitted.ok()) Log(LogLevel::kDebug, fitted.message(), "; staging on the host instead");
    return fitted.ok();
  }

  device::GpuIpcAddress TakeReservedSlot() {
    reserved_->user = sent_ + 1;
    return reserved_->remote_address;
  }

  void Publish(const Signature& signature, size_t bytes, Addresses addresses) {
    addresses.probe = Probe();
    std::memcpy(next_descriptor().data.data(), &addresses, sizeof(addresses));
    PublishDescriptor(next_descriptor(), signature, bytes, Payload::kInline);
    if (addresses.data.id != 0) last_zero_copy_ = sent_;
  }

  // A thread can reach any of our memory, and a process what we allocated on the GPU.
  device::GpuIpcAddress PlaceOf(const std::byte* data, size_t bytes) {
    if (BetweenThreads()) return {.id = 1, .offset = reinterpret_cast<uintptr_t>(data)};
    const absl::StatusOr<device::GpuIpcAddress> remote_address =
        device::ShareGpuMemory(gpu_, data, bytes);
    return Check(remote_address.status()) ? *remote_address : device::GpuIpcAddress();
  }

  std::byte* AddressOf(const device::GpuIpcAddress& remote_address, size_t bytes,
                       std::shared_ptr<std::byte>& open) {
    if (remote_address.id == 0) return nullptr;
    if (BetweenThreads()) return std::bit_cast<std::byte*>(remote_address.offset);
    if (remote_address.id == kOnHost) {
      const auto arena = resources_.peer_arena->Prefix(remote_address.offset + bytes);
      return Check(arena.status()) ? arena->data() + remote_address.offset : nullptr;
    }
    const absl::StatusOr<std::shared_ptr<std::byte>> address = Import(remote_address, bytes);
    // A peer that has given up may free what it offered. BeginPeerAccess then refuses the message.
    if (theirs_->revoked.load()) return nullptr;
    if (!Check(address.status())) return nullptr;
    if (*address == nullptr) Check(Error(HCCL_E_MEMORY, "the peer freed a buffer during the call"));
    return (open = *address).get();
  }

  absl::StatusOr<std::shared_ptr<std::byte>> Import(const device::GpuIpcAddress& remote_address,
                                                    size_t bytes) {
    if (!imports_) {
      HCCLX_ASSIGN_OR_RETURN(
          imports_, device::GpuImports::Of(peer_process_, resources_.peer_arena->fd(), gpu_));
    }
    return imports_->Open(remote_address, bytes);
  }

  device::Gpu& gpu_;
  const uint64_t peer_process_;
  std::array<Slot, kSlotDepth> slots_;
  Slot* reserved_ = nullptr;
  device::DeviceBuffer probe_;
  std::optional<Deadline> full_until_;
  bool logged_staging_ = false;
  bool logged_unwritable_ = false;
  std::shared_ptr<device::GpuImports> imports_;
  // The current message's blocks stay open even if a peer that has given up frees them.
  std::shared_ptr<std::byte> open_data_, open_reply_;
};

}  // namespace

std::unique_ptr<Link> ConnectGpuDma(LinkConnector& connector, const LinkSpec& spec) {
  return std::make_unique<GpuDmaLink>(connector, spec);
}

}  // namespace hcclx::transport
