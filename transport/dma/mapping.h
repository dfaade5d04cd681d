#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <span>

#include "base/fd.h"
#include "base/status.h"

namespace hcclx::transport {

// The start of a memfd, mapped shared.
class Mapping {
 public:
  static absl::StatusOr<std::shared_ptr<Mapping>> Of(const Fd& file, size_t bytes);

  Mapping(std::span<std::byte> reservation, std::byte* data)
      : reservation_(reservation), data_(data) {}
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  std::byte* data() const { return data_; }

 private:
  std::span<std::byte> reservation_;
  std::byte* data_;
};

// Backs shared pages now, so that a lack of memory is an error here and not SIGBUS later.
absl::Status Populate(std::byte* data, size_t bytes);

// Another process's arena. It can be as large as that host's memory, so only as much of it is
// mapped as zero-copy messages have reached.
class PeerArena {
 public:
  // One per peer process, however many links lead there.
  static std::shared_ptr<PeerArena> Of(uint64_t process, Fd file);

  explicit PeerArena(Fd file) : file_(std::move(file)) {}

  int fd() const { return file_.get(); }

  // A prefix of at least `bytes`. Earlier results stay valid.
  absl::StatusOr<std::span<std::byte>> Prefix(uint64_t bytes);

 private:
  const Fd file_;
  std::mutex mutex_;
  std::list<std::shared_ptr<Mapping>> mappings_;
  size_t mapped_bytes_ = 0;
};

}  // namespace hcclx::transport
