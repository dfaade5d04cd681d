#include "transport/transport.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "base/log.h"
#include "transport/tcp/link_socket.h"

namespace hcclx::transport {
namespace {

struct Header {
  static constexpr uint32_t kMagic = 0x31584c48;

  uint32_t magic;
  uint32_t bytes;
  Signature signature;
};
static_assert(sizeof(Header) == 32);

// Up to here a message takes one system call each way, at the price of a copy.
constexpr size_t kSmall = 8 << 10;

// Memory that only grows, and whose payload after a Header is aligned to a cache line.
class Buffer {
 public:
  std::byte* data() { return reinterpret_cast<std::byte*>(lines_.data()) + kPadding; }
  void Fit(size_t bytes) {
    if (lines_.size() * sizeof(CacheLine) < bytes + kPadding) {
      const size_t lines = (bytes + kPadding) / sizeof(CacheLine) + 1;
      lines_.reserve(lines);
      lines_.resize(lines);
    }
  }

 private:
  struct alignas(64) CacheLine {
    std::array<std::byte, 64> bytes;
  };
  static constexpr size_t kPadding = sizeof(CacheLine) - sizeof(Header);

  std::vector<CacheLine> lines_;
};

class TcpLink final : public Link {
 public:
  TcpLink(LinkConnector& connector, const LinkSpec& spec)
      : connector_(connector), spec_(spec), socket_(connector.socket_cache().Get(key())) {}

  ~TcpLink() override {
    if (!socket_->inherited()) connector_.socket_cache().Remove(key());
  }

  bool Open() override {
    if (!socket_->closed() || socket_->generation() > 0) return true;
    Connect();
    return false;
  }

  bool Send(const Signature& signature, std::span<const std::byte> data,
            const ZeroCopy& /*zero_copy*/) override {
    if (data.size() > kSmall && Flush(committed_)) return SendDirectly(signature, data);
    std::byte* slot = Reserve(data.size());
    if (slot == nullptr) return false;
    std::ranges::copy(data, slot);
    Commit(signature, data.size(), /*replied=*/false);
    return true;
  }

  std::byte* Reserve(size_t bytes) override {
    if (!Flush(committed_ - std::min<uint64_t>(committed_, kSlotDepth - 1))) return nullptr;
    Buffer& buffer = queue_[committed_ - flushed_].buffer;
    buffer.Fit(sizeof(Header) + bytes);
    return buffer.data() + sizeof(Header);
  }

  void Commit(const Signature& signature, size_t bytes, bool replied) override {
    Frame& frame = queue_[committed_ - flushed_];
    if (replied) std::swap(frame.buffer, inbox_);
    const Header header = {Header::kMagic, static_cast<uint32_t>(bytes), signature};
    std::memcpy(frame.buffer.data(), &header, sizeof(header));
    frame.sent = 0;
    frame.size = sizeof(header) + bytes;
    Count(traffic_.payload_sent, bytes);
    if (Flush(++committed_) && replied) std::swap(queue_.front().buffer, inbox_);
  }

  const Message* Peek(const Signature& expected, std::span<std::byte> into) override {
    if (payload_ == nullptr && !ReadHeader(expected, into)) return nullptr;
    while (received_ < message_.bytes) {
      const size_t got = Receive(payload_ + received_, message_.bytes - received_);
      if (got == 0) return nullptr;
      received_ += got;
    }
    return &message_;
  }

  void Release(bool /*replied*/) override {
    // What was read ahead moves to the front, which keeps every payload aligned.
    std::memmove(inbox_.data(), inbox_.data() + used_, buffered_ - used_);
    buffered_ -= used_;
    payload_ = nullptr;
  }

  uint64_t SendPosition() const override { return committed_; }

  bool Flush(uint64_t position) override {
    while (flushed_ < committed_) {
      Frame& frame = queue_.front();
      iovec rest = {frame.buffer.data() + frame.sent, frame.size - frame.sent};
      frame.sent += Moved(socket_->Send({&rest, 1}), traffic_.wire_sent);
      if (frame.sent < frame.size) break;
      // The emptied buffer is the next to be used, so that the others rarely need to exist.
      const auto queued = static_cast<ptrdiff_t>(committed_ - flushed_++);
      std::rotate(queue_.begin(), queue_.begin() + 1, queue_.begin() + queued);
    }
    return flushed_ >= position;
  }

  bool needs_polling() const override { return true; }

 private:
  struct Frame {
    Buffer buffer;
    size_t sent = 0;
    size_t size = 0;
  };

  // Copies only what the kernel does not take.
  bool SendDirectly(const Signature& signature, std::span<const std::byte> data) {
    Header header = {Header::kMagic, static_cast<uint32_t>(data.size()), signature};
    std::array<iovec, 2> parts = {
        {{&header, sizeof(header)}, {const_cast<std::byte*>(data.data()), data.size()}}};
    Frame& frame = queue_.front();
    frame.size = sizeof(header) + data.size();
    frame.sent = Moved(socket_->Send(parts), traffic_.wire_sent);
    Count(traffic_.payload_sent, data.size());
    ++committed_;
    if (frame.sent == frame.size) {
      ++flushed_;
      return true;
    }
    if (!failed() && !std::exchange(logged_queueing_, true)) {
      Log(LogLevel::kDebug, "the socket to rank ", spec_.peer.rank,
          " of the job is full, so the rest of a tile is copied to the link's queue");
    }
    frame.buffer.Fit(frame.size);
    std::memcpy(frame.buffer.data(), &header, sizeof(header));
    const size_t taken = std::max(frame.sent, sizeof(header)) - sizeof(header);
    std::ranges::copy(data.subspan(taken), frame.buffer.data() + sizeof(header) + taken);
    return true;
  }

  bool ReadHeader(const Signature& expected, std::span<std::byte> into) {
    constexpr size_t kReadAhead = sizeof(Header) + kSmall;
    inbox_.Fit(kReadAhead);
    if (buffered_ < sizeof(Header)) {
      buffered_ += Receive(inbox_.data() + buffered_, kReadAhead - buffered_);
      if (buffered_ < sizeof(Header)) return false;
    }
    Header header{};
    std::memcpy(&header, inbox_.data(), sizeof(header));
    if (header.magic != Header::kMagic || header.bytes > spec_.slot_bytes) {
      Check(Error(HCCL_E_TCP_TRANSFER, "the peer sent a malformed message"));
      return false;
    }
    received_ = std::min<size_t>(buffered_ - sizeof(header), header.bytes);
    used_ = sizeof(header) + received_;
    if (received_ < header.bytes && header.bytes == into.size() && header.signature == expected) {
      payload_ = into.data();
      std::memcpy(payload_, inbox_.data() + sizeof(header), received_);
    } else {
      inbox_.Fit(sizeof(header) + header.bytes);
      payload_ = inbox_.data() + sizeof(header);
    }
    message_ = {.signature = header.signature, .bytes = header.bytes, .data = payload_};
    // A sum written over its term halves what a tile keeps in the cache. The inbox then leaves as a
    // frame, so it must hold nothing else, and nothing is read ahead of a large message.
    if (header.bytes > kSmall && payload_ != into.data()) message_.reply = payload_;
    return true;
  }

  size_t Receive(std::byte* to, size_t most) {
    return Moved(socket_->Receive({to, most}), traffic_.wire_received);
  }

  size_t Moved(const absl::StatusOr<size_t>& bytes, std::atomic<uint64_t>& counter) {
    if (!bytes.ok()) {
      Check(bytes.status());
    } else if (*bytes > 0) {
      Count(counter, *bytes);
    } else if (socket_->closed()) {
      Connect();
    }
    return bytes.value_or(0);
  }

  void Connect() {
    if (!failed())
      Check(connector_.Poll(spec_, /*shared_bytes=*/0, socket_->generation()).status());
  }

  LinkKey key() const { return {spec_.communicator, spec_.peer.rank, spec_.traffic_class}; }

  LinkConnector& connector_;
  const LinkSpec spec_;
  const std::shared_ptr<LinkSocket> socket_;

  std::array<Frame, kSlotDepth> queue_;  // Unsent frames first, oldest first.
  uint64_t committed_ = 0;
  uint64_t flushed_ = 0;
  bool logged_queueing_ = false;

  Buffer inbox_;
  size_t buffered_ = 0;           // Read ahead into the inbox.
  size_t used_ = 0;               // The part of that which is the current message's.
  std::byte* payload_ = nullptr;  // Null between messages.
  size_t received_ = 0;
  Message message_;
};

}  // namespace

std::unique_ptr<Link> ConnectTcp(LinkConnector& connector, const LinkSpec& spec) {
  std::unique_ptr<Link> link = std::make_unique<TcpLink>(connector, spec);
  return spec.gpu == nullptr ? std::move(link) : StageForGpu(std::move(link), spec);
}

}  // namespace hcclx::transport
