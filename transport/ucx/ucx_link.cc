// The Link on a UCX channel. It takes the worker's lock, and decides when the worker progresses.
#include <mutex>

#include "base/lifetime.h"
#include "transport/transport.h"
#include "transport/ucx/worker.h"

namespace hcclx::transport {
namespace {

using ucx::Worker;

class UcxLink final : public Link {
 public:
  UcxLink(LinkConnector& connector, const LinkSpec& spec)
      : connector_(connector), worker_(static_cast<Worker&>(*connector.owner())), spec_(spec) {
    spec_.traffic_class |= LinkConnector::kOwnedClass;
  }

  ~UcxLink() override {
    if (connection_ == nullptr || generation_ != ForkGeneration()) return;
    for (Backoff backoff; !RevokePeerAccess() && !DetachPeer();) backoff.Pause();
    worker_.Finish(*connection_);
  }

  bool Open() override {
    if (open_ || failed()) return open_;
    if (connection_ == nullptr && !Check(connector_.Poll(spec_, /*shared_bytes=*/0).status()))
      return false;
    const std::lock_guard lock(worker_.lock());
    if (connection_ == nullptr) {
      connection_ = worker_.Claim({spec_.communicator, spec_.peer.rank, spec_.traffic_class});
      if (connection_ == nullptr) return false;
      traffic_in_use_ = &channel().traffic();
    }
    worker_.ServeSockets();
    worker_.Progress();
    open_ = Note(channel().IsOpen());
    if (open_ && channel().Configure(spec_.self.host_id == spec_.peer.host_id, spec_.slot_bytes))
      smallest_direct_ = ucx::kSmallestRendezvous;
    return open_;
  }

  bool Send(const Signature& signature, std::span<const std::byte> data,
            const ZeroCopy& zero_copy) override {
    const std::lock_guard lock(worker_.lock());
    if (!Note(HasRoom())) return false;
    channel().Send(signature, data, zero_copy.data);
    return true;
  }

  std::byte* Reserve(size_t bytes) override {
    const std::lock_guard lock(worker_.lock());
    return Note(HasRoom() ? channel().Reserve(bytes) : nullptr);
  }

  void Commit(const Signature& signature, size_t bytes, bool replied) override {
    const std::lock_guard lock(worker_.lock());
    channel().Commit(signature, bytes, replied);
  }

  const Message* Peek(const Signature& expected, std::span<std::byte> into) override {
    const std::lock_guard lock(worker_.lock());
    channel().Expect(expected, into);
    const Message* message = worker_.ProgressUntil([&] { return channel().Peek(); });
    channel().Expect(expected, {});
    return Note(message);
  }

  void Release(bool replied) override {
    const std::lock_guard lock(worker_.lock());
    channel().Release(replied);
  }

  uint64_t SendPosition() const override { return channel().committed(); }

  bool Flush(uint64_t position) override {
    const std::lock_guard lock(worker_.lock());
    if (channel().active()) worker_.Progress();
    return Note(channel().flushed() >= position);
  }

  bool needs_polling() const override { return true; }

  bool RevokePeerAccess() override {
    if (connection_ == nullptr) return true;
    const std::lock_guard lock(worker_.lock());
    if (!worker_.running() || !channel().UsesCallersMemory()) return true;
    worker_.Close(*connection_);
    cancel_by_ = std::min(cancel_by_, After(ucx::longest_cancel));
    return worker_.ProgressUntil([&] { return channel().idle(); });
  }

  bool DetachPeer() override {
    if (Clock::now() < cancel_by_) return false;
    const std::lock_guard lock(worker_.lock());
    worker_.Halt(Error(HCCL_E_NETWORK, "UCX did not cancel a transfer with rank ", spec_.peer.rank,
                       " of the job, so this rank has closed all its UCX ",
                       "links; check the network adapter, and restart the rank"));
    return true;
  }

  const Traffic& traffic() const override { return *traffic_in_use_; }

 private:
  ucx::Channel& channel() const { return connection_->channel; }

  bool HasRoom() {
    return worker_.ProgressUntil([&] { return !channel().full(); });
  }

  // A call that cannot succeed makes the channel's failure the link's.
  template <typename Result>
  Result Note(Result result) {
    if (!result) Check(channel().error());
    return result;
  }

  LinkConnector& connector_;
  Worker& worker_;
  LinkSpec spec_;
  const uint32_t generation_ = ForkGeneration();
  Worker::Connection* connection_ = nullptr;
  bool open_ = false;
  Deadline cancel_by_ = kNever;
  std::atomic<const Traffic*> traffic_in_use_{&traffic_};
};

}  // namespace

absl::Status PrepareUcx(LinkConnector& connector, const Endpoint& self) {
  if (connector.owner() != nullptr) return absl::OkStatus();
  HCCLX_ASSIGN_OR_RETURN(std::unique_ptr<Worker> worker, Worker::Create(self));
  connector.SetOwner(std::move(worker));
  return absl::OkStatus();
}

std::unique_ptr<Link> ConnectUcx(LinkConnector& connector, const LinkSpec& spec) {
  std::unique_ptr<Link> link = std::make_unique<UcxLink>(connector, spec);
  return spec.gpu == nullptr ? std::move(link) : StageForGpu(std::move(link), spec);
}

}  // namespace hcclx::transport
