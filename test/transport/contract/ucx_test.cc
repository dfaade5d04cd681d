// What is particular to UCX's links. Faults come from replacing one of UCX's functions.
#include <sys/socket.h>

#include <functional>
#include <future>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "device/memory/allocations.h"
#include "test/support/forbid.h"
#include "test/transport/contract/link_fixture.h"
#include "transport/ucx/worker.h"

namespace hcclx::transport {
namespace {

ucx::Api real_ucx;

class UcxContract : public LinkContract {
 protected:
  void SetUp() override {
    LinkContract::SetUp();
    real_ucx = ucx::api;
  }
  void TearDown() override {
    for (void* start : listed_) {
      EXPECT_TRUE(device::RemoveAllocation(start, device::AllocationKind::kBlock).ok());
    }
    LinkContract::TearDown();
    Replace([] { ucx::api = real_ucx; });
  }

  ucx::Worker& WorkerOf(int end) { return static_cast<ucx::Worker&>(*connectors_[end]->owner()); }

  // The workers' threads call UCX under these locks.
  template <typename Function>
  void Replace(Function change) {
    const std::scoped_lock lock(WorkerOf(0).lock(), WorkerOf(1).lock());
    change();
  }

  // As aclrtMalloc gives it.
  std::span<std::byte> Allocation() {
    auto memory = device::ArenaAllocate(kSlotBytes).value();
    listed_.push_back(memory.get());
    const std::span bytes(memory.get(), kSlotBytes);
    device::AddAllocation(std::move(memory), kSlotBytes, device::AllocationKind::kBlock, {});
    return bytes;
  }

  bool Carries(uint64_t number, std::span<std::byte> from, std::span<std::byte> into) {
    std::ranges::copy(Payload(number, from.size()), from.begin());
    EXPECT_TRUE(a_->Send(SignatureOf(0), from, {.data = true}));
    const bool same = Same(Await(*a_, *b_, into).data, Payload(number, from.size()));
    b_->Release(/*replied=*/false);
    return Eventually([&] { return a_->Flush(a_->SendPosition()); }) && same;
  }

  static bool Uses(const char* layers) { return std::strcmp(GetParam().layers, layers) == 0; }

  std::vector<void*> listed_;
};

TEST_P(UcxContract, AnAllocationIsRegisteredOnceAndUntilItIsFreed) {
  static std::atomic<int> maps, unmaps;
  maps = unmaps = 0;
  Replace([] {
    ucx::api.ucp_mem_map = [](auto... arguments) {
      ++maps;
      return real_ucx.ucp_mem_map(arguments...);
    };
    ucx::api.ucp_mem_unmap = [](auto... arguments) {
      ++unmaps;
      return real_ucx.ucp_mem_unmap(arguments...);
    };
  });
  const int each = Uses("tcp") || Uses("sm") ? 0 : 1;
  const std::span<std::byte> into = Allocation();
  for (int round = 1; round <= 3; ++round) {
    const std::span<std::byte> from = Allocation();
    for (size_t offset = 0; offset < 5000; offset += 1000) {
      EXPECT_TRUE(Carries(offset + round, from.subspan(offset), into.subspan(offset)));
    }
    ASSERT_TRUE(device::RemoveAllocation(listed_.back(), device::AllocationKind::kBlock).ok());
    listed_.pop_back();
    EXPECT_TRUE(Eventually([&] { return unmaps == each * round; }));
    // The receiver's thread may have read a message into a slot, before Peek asked for it.
    EXPECT_GE(maps, each * (round + 1));
    EXPECT_LE(maps, each * (round + 2));
  }
}

// A call that fails on a shared-memory link may give its output new pages.
TEST_P(UcxContract, MemoryThatWasDetachedCarriesItsNewContents) {
  const std::span<std::byte> from = Allocation(), into = Allocation();
  EXPECT_TRUE(Carries(1, from, into));
  ASSERT_TRUE(device::ArenaDetach(from).ok());
  EXPECT_TRUE(Carries(2, from, into));
  ASSERT_TRUE(device::ArenaDetach(into).ok());
  EXPECT_TRUE(Carries(3, from, into));
}

TEST_P(UcxContract, TheServiceThreadNeverWaitsForTheWorker) {
  std::future<void> served;
  const std::lock_guard busy(WorkerOf(1).lock());
  served = std::async(std::launch::async, [&] {
    WorkerOf(1).Adopt({2, 0, 0}, Fd(socket(AF_UNIX, SOCK_STREAM, 0)));
    WorkerOf(1).Forget(2);
  });
  EXPECT_EQ(served.wait_for(std::chrono::seconds(60)), std::future_status::ready);
}

TEST_P(UcxContract, FragmentsOutOfOrderAreAnError) {
  if (!Uses("sm")) GTEST_SKIP() << "only shared memory takes two fragments at once";
  static std::function<ucs_status_ptr_t()> first;
  first = nullptr;
  Replace([] {
    ucx::api.ucp_am_send_nbx = [](auto... arguments) -> ucs_status_ptr_t {
      if (!first) {
        first = [=] { return real_ucx.ucp_am_send_nbx(arguments...); };
        return nullptr;
      }
      ucx::api.ucp_am_send_nbx = real_ucx.ucp_am_send_nbx;
      ucs_status_ptr_t request = real_ucx.ucp_am_send_nbx(arguments...);
      EXPECT_EQ(first(), nullptr);
      return request;
    };
  });
  ASSERT_TRUE(a_->Send(SignatureOf(0), Payload(0, 2 * ucx::kSmallFragment), {}));
  EXPECT_TRUE(Eventually([&] {
    a_->Progress();
    return b_->Peek(SignatureOf(0), {}) != nullptr || !b_->failure().ok();
  }));
  EXPECT_TRUE(absl::StrContains(b_->failure().message(), "out of order")) << b_->failure();
}

TEST_P(UcxContract, ATransferThatIsNeverCancelledEndsEveryLink) {
  if (Uses("tcp")) GTEST_SKIP() << "the kernel takes a slot of this test at once";
  const Duration usual = std::exchange(ucx::longest_cancel, std::chrono::milliseconds(50));
  const absl::Cleanup restore = [&] { ucx::longest_cancel = usual; };
  const std::unique_ptr<Link> other = Connect(0, 2);
  ASSERT_TRUE(Eventually([&] { return other->Open(); }));
  {
    // As if the peer were stopped.
    const std::lock_guard stop(WorkerOf(1).lock());
    ucx::api.ucp_ep_close_nbx = [](auto...) -> ucs_status_ptr_t { return nullptr; };
    ASSERT_TRUE(a_->Send(SignatureOf(0), Allocation(), {.data = true}));
    EXPECT_FALSE(a_->RevokePeerAccess());
    EXPECT_TRUE(Eventually([&] { return a_->DetachPeer(); }));
    ucx::api.ucp_ep_close_nbx = real_ucx.ucp_ep_close_nbx;
  }
  EXPECT_TRUE(a_->RevokePeerAccess());
  const std::unique_ptr<Link> later = Connect(0, 3);
  EXPECT_TRUE(Eventually([&] { return !later->Open() && !later->failure().ok(); }));
  EXPECT_EQ(other->Peek({}, {}), nullptr);
  for (const Link* link : {other.get(), later.get()}) {
    EXPECT_TRUE(absl::StrContains(link->failure().message(), "did not cancel")) << link->failure();
  }
  EXPECT_TRUE(Eventually([&] {
    EXPECT_EQ(b_->Peek(SignatureOf(0), {}), nullptr);
    return !b_->failure().ok();
  }));
}

TEST_P(UcxContract, OnceKernelCopiesAreForbiddenNewLinksCopyAndOldOnesSaySo) {
  if (!Uses("sm") || !a_->MovesDirectly(kSlotBytes)) GTEST_SKIP() << "no process_vm_readv here";
  const auto forbid = [&] {
    ASSERT_TRUE(test::ForbidKernelCopies(/*all_threads=*/true));
    const std::unique_ptr<Link> from = Connect(0, 2), to = Connect(1, 2);
    ASSERT_TRUE(Open(*from, *to));
    for (Link* link : {from.get(), a_.get()}) {
      ASSERT_TRUE(link->Send(SignatureOf(0), Payload(0, kSlotBytes), {.data = true}));
    }
    EXPECT_TRUE(Receive(*from, *to, 0, kSlotBytes));
    EXPECT_TRUE(Eventually([&] { return TryReceive(*b_, 0, kSlotBytes) || !b_->failure().ok(); }));
    std::cerr << b_->failure();
  };
  // A filter is for ever, so this runs in a new process.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT((forbid(), _exit(HasFailure())), testing::ExitedWithCode(0), "UCX_TLS=\\^cma");
}

std::vector<Backend> UcxBackends() {
  std::vector<Backend> backends = Backends();
  std::erase_if(backends, [](const Backend& one) { return one.transport->connect != ConnectUcx; });
  return backends;
}
INSTANTIATE_TEST_SUITE_P(, UcxContract, testing::ValuesIn(UcxBackends()), NameOfBackend);

}  // namespace
}  // namespace hcclx::transport
