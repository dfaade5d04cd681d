// Every open book of this process, whatever its job. This is how a chain of waits crosses from one
// communicator into another. Threads of one process are different ranks if their devices differ.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "base/lifetime.h"
#include "hcomm/health/book.h"

namespace hcclx {

class Board {
 public:
  // A rank that opens a communicator has got over its last error.
  void Pin(const Book& book) {
    const std::lock_guard lock(mutex_);
    books_.push_back(&book);
    last_errors_.erase(book.device());
    refusals_.erase(book.device());
  }

  void Unpin(const Book& book) {
    const std::lock_guard lock(mutex_);
    std::erase(books_, &book);
    closed_calls_[book.device()] += book.tally.history.added();
  }

  void SetLastError(int32_t device, std::string text) {
    const std::lock_guard lock(mutex_);
    last_errors_[device] = std::move(text);
    refusals_.erase(device);
  }

  // Peers' diagnoses quote `text` until the rank makes another call. `device` is the calling
  // thread's, and counts only in a process that has ranks on several.
  void SetRefusal(int32_t device, std::string text) {
    const std::lock_guard lock(mutex_);
    const auto like_first = [&](const Book* book) { return book->device() == books_[0]->device(); };
    if (!books_.empty() && std::ranges::all_of(books_, like_first)) device = books_[0]->device();
    // A call that is refused with the diagnosis adds nothing to it.
    const std::string& diagnosis = last_errors_[device];
    if (!diagnosis.empty() && text.ends_with(diagnosis)) return;
    refusals_[device] = {std::move(text), CallsOf(device)};
  }

  // Says what may be keeping the device's rank from its calls.
  void Excuse(int32_t device, wire::Answer& answer) {
    const std::lock_guard lock(mutex_);
    const Refusal& refusal = refusals_[device];
    const bool current = !refusal.text.empty() && refusal.calls == CallsOf(device);
    answer.set_last_error(current ? refusal.text : last_errors_[device]);
    for (const Book* book : books_) {
      if (book->device() != device) continue;
      const std::optional<wire::Wait> wait = book->LongestWait();
      if (wait && wait->seconds() > answer.elsewhere().seconds())
        *answer.mutable_elsewhere() = *wait;
    }
  }

  // Replaces that by the wait behind which the asker's own counterpart is queued, if there is one.
  void FindWaitAhead(const wire::Question& question, uint32_t rank, wire::Answer& answer) {
    const std::lock_guard lock(mutex_);
    for (const Book* book : books_) {
      if (const std::optional<wire::Wait> wait = book->WaitAheadOf(question, rank)) {
        *answer.mutable_elsewhere() = *wait;
        return answer.set_queued_behind(true);
      }
    }
  }

 private:
  struct Refusal {
    std::string text;
    uint64_t calls = 0;  // CallsOf at the time.
  };

  uint64_t CallsOf(int32_t device) {
    uint64_t calls = closed_calls_[device];
    for (const Book* book : books_) {
      if (book->device() == device) calls += book->tally.history.added();
    }
    return calls;
  }

  std::mutex mutex_;  // Taken before any book's.
  std::vector<const Book*> books_;
  std::map<int32_t, std::string> last_errors_;
  std::map<int32_t, Refusal> refusals_;
  std::map<int32_t, uint64_t> closed_calls_;
};

}  // namespace hcclx
