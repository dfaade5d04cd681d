#include "hcomm/health/shelf.h"

#include "hcomm/health/board.h"

namespace hcclx {

void Shelf::Retire(uint64_t communicator) {
  constexpr size_t kMostClosed = 32;
  const auto book = open_.extract(communicator);
  if (book) closed_.push_front(book.mapped());
  if (closed_.size() > kMostClosed) closed_.pop_back();
}

Book* Shelf::Find(uint64_t communicator) const {
  if (const auto book = open_.find(communicator); book != open_.end()) return book->second.get();
  for (const std::shared_ptr<Book>& book : closed_) {
    if (book->membership.id == communicator) return book.get();
  }
  return nullptr;
}

wire::Answer Shelf::Answer(const wire::Question& question) const {
  wire::Answer answer;
  if (question.everything()) {
    for (const auto& [id, book] : open_) {
      book->Sample();
      *answer.add_reports() = book->Report(question);
    }
    return answer;
  }
  ProcessWide<Board>().Excuse(device_, answer);
  if (const Book* book = Find(question.communicator())) {
    *answer.add_reports() = book->Report(question);
    if (question.has_call())
      ProcessWide<Board>().FindWaitAhead(question, book->membership.rank, answer);
  }
  return answer;
}

// Every rank gets every testament, so it is short.
wire::Loss Shelf::Testament() const {
  constexpr int kMostReports = 4;
  constexpr int kMostUncompared = 32;
  wire::Question question;
  question.set_up_to(UINT64_MAX);
  question.set_depth(2);
  wire::Loss loss;
  const auto add = [&](const Book& book) {
    if (loss.reports_size() < (book.EndsUncompared() ? kMostUncompared : kMostReports))
      *loss.add_reports() = book.Report(question);
  };
  for (const auto& [id, book] : open_) add(*book);
  for (const std::shared_ptr<Book>& book : closed_) add(*book);
  wire::Answer excuse;
  ProcessWide<Board>().Excuse(device_, excuse);
  loss.set_last_error(excuse.last_error());
  return loss;
}

}  // namespace hcclx
