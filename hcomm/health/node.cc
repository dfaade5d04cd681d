#include "hcomm/health/node.h"

#include <mutex>
#include <vector>

#include "base/lifetime.h"
#include "hcomm/health/staff.h"

namespace hcclx {
namespace {

constexpr Duration kLongestExit = std::chrono::seconds(2);

struct LiveNodes {
  std::mutex mutex;
  std::vector<Staff*> staffs;
};

// Unlike an atexit handler, this runs after the program's static destructors, which may still make
// calls.
[[gnu::destructor]] void SayGoodbyeAtExit() {
  LiveNodes& live = ProcessWide<LiveNodes>();
  const std::lock_guard lock(live.mutex);
  std::vector<std::future<void>> goodbyes;
  goodbyes.reserve(live.staffs.size());
  for (Staff* staff : live.staffs) goodbyes.push_back(staff->Leave(/*exiting=*/true));
  const Deadline deadline = After(kLongestExit);
  for (const std::future<void>& goodbye : goodbyes) goodbye.wait_until(deadline);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Node>> Node::Start(Seat seat, const Settings& settings) {
  HCCLX_ASSIGN_OR_RETURN(const std::vector<Fault> faults, ReadFaults());
  return std::make_shared<Node>(std::make_unique<Staff>(std::move(seat), settings, faults));
}

Node::Node(std::unique_ptr<Staff> staff) : staff_(std::move(staff)), generation_(ForkGeneration()) {
  LiveNodes& live = ProcessWide<LiveNodes>();
  const std::lock_guard lock(live.mutex);
  live.staffs.push_back(staff_.get());
}

Node::~Node() {
  LiveNodes& live = ProcessWide<LiveNodes>();
  if (inherited()) {
    // The parent's LiveNodes, which the child never uses or frees, still points to it.
    [[maybe_unused]] const Staff* abandoned = staff_.release();
    return;
  }
  staff_->Leave(/*exiting=*/false).wait();
  const std::lock_guard lock(live.mutex);
  std::erase(live.staffs, staff_.get());
}

const Roster& Node::roster() const { return staff_->roster; }

LinkConnector& Node::link_connector() { return staff_->link_connector; }

bool Node::inherited() const { return generation_ != ForkGeneration(); }

}  // namespace hcclx
