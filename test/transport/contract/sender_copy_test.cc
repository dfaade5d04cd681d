// Zero-copy messages that the sender helps to copy, in device memory and on the heap.
#include "test/support/forbid.h"
#include "test/transport/contract/link_fixture.h"
#include "transport/dma/cma_copier.h"

namespace hcclx::transport {
namespace {

constexpr Copier kCopiers[] = {Copier::kBoth, Copier::kSender};

// What is wrong until a message has overwritten it.
std::span<const std::byte> Stale() { return Payload(999, kSlotBytes); }

// The caller's part, once Peek has given it the message.
bool Take(Link& link, const Message& message, std::span<std::byte> into) {
  if (message.zero_copy && !link.BeginPeerAccess()) return false;
  Copy(into.data(), message.data, message.bytes, StorePolicy::kCached);
  const bool intact = link.EndPeerAccess();
  link.Release(/*replied=*/false);
  return intact;
}

class SenderCopy : public LinkContract {
 protected:
  std::span<std::byte> Memory(bool on_heap, std::span<const std::byte> contents) {
    return on_heap ? heap_.emplace_back(contents.begin(), contents.end()) : DeviceMemory(contents);
  }

  // Every kind of copier between every kind of memory.
  void TryAll(size_t bytes, StorePolicy stores = StorePolicy::kCached) {
    for (int turn = 0; turn < 8; ++turn) {
      const auto data = Memory((turn & 1) != 0, Payload(turn, bytes));
      const auto room = Memory((turn & 2) != 0, Stale());
      ASSERT_TRUE(a_->Send(SignatureOf(0), data, {true, kCopiers[turn / 4], stores}));
      ASSERT_TRUE(Take(*b_, Await(*a_, *b_, room.first(bytes)), room));
      EXPECT_TRUE(Same(room.data(), Payload(turn, bytes))) << turn << ", " << bytes << " bytes";
      EXPECT_TRUE(Same(room.data() + bytes, Stale().subspan(bytes)));
      EXPECT_TRUE(a_->Flush(a_->SendPosition()));
    }
  }

  // Both ends send and receive at once, each on a thread of its own.
  void Race(bool forbidden_to_a, bool forbidden_to_b) {
    const auto play = [](Link& link, std::array<std::span<std::byte>, 4> memory, bool forbidden) {
      for (uint64_t number = 0; number < 400 && !HasFailure(); ++number) {
        if (number == 100 && forbidden) test::ForbidKernelCopies(/*all_threads=*/false);
        const std::span<std::byte> data = memory[number % 2], room = memory[2 + number / 2 % 2];
        std::ranges::copy(Payload(number, kSlotBytes), data.begin());
        const ZeroCopy zero_copy = {true, kCopiers[number / 4 % 2]};
        ASSERT_TRUE(Eventually([&] { return link.Send(SignatureOf(0), data, zero_copy); }));
        ASSERT_TRUE(Take(link, Await(link, link, room), room));
        EXPECT_TRUE(Same(room.data(), Payload(number, kSlotBytes))) << number;
        ASSERT_TRUE(Eventually([&] { return link.Flush(link.SendPosition()); }));
      }
    };
    const auto memory = [&] {
      return std::array{Memory(false, Stale()), Memory(true, Stale()), Memory(false, Stale()),
                        Memory(true, Stale())};
    };
    const std::jthread first(play, std::ref(*a_), memory(), forbidden_to_a);
    const std::jthread second(play, std::ref(*b_), memory(), forbidden_to_b);
  }

  static const char* WhyNotForbid() {
    if (std::strcmp(GetParam().layers, "sm") == 0)
      return "a UCX link asks the kernel only as it connects";
    bool can = false;
    std::thread([&] { can = test::ForbidKernelCopies(/*all_threads=*/false); }).join();
    return can ? nullptr : "this system takes no seccomp filter";
  }

  std::vector<Bytes> heap_;
};

TEST_P(SenderCopy, DeliversEverySizeWithEveryKindOfStores) {
  for (const size_t bytes : kSizes) TryAll(bytes);
  TryAll(70001, StorePolicy::kStreaming);
  TryAll(kSlotBytes, StorePolicy::kMixed);
}

TEST_P(SenderCopy, ASenderThatWasToDoHalfIsNotWaitedFor) {
  if (!SharesMemory()) GTEST_SKIP() << "a socket may need its sender to go on";
  const auto room = DeviceMemory(Stale());
  ASSERT_TRUE(
      a_->Send(SignatureOf(0), DeviceMemory(Payload(0, kSlotBytes)), {true, Copier::kBoth}));
  const Message* message = b_->Peek(SignatureOf(0), room);
  ASSERT_NE(message, nullptr);
  ASSERT_TRUE(Take(*b_, *message, room));
  EXPECT_TRUE(Same(room.data(), Payload(0, kSlotBytes)));
}

TEST_P(SenderCopy, AnUnexpectedMessageCanBeReadAndLandsNowhere) {
  for (const bool on_heap : {false, true}) {
    const auto room = Memory(on_heap, Stale());
    ASSERT_TRUE(
        a_->Send(SignatureOf(1), Memory(on_heap, Payload(1, kSlotBytes)), {true, Copier::kSender}));
    Await(*a_, *b_, room);
    EXPECT_TRUE(TryReceive(*b_, 1, kSlotBytes));
    EXPECT_TRUE(Same(room.data(), Stale()));
  }
}

TEST_P(SenderCopy, AReceiverThatHasAbortedIsNotWrittenTo) {
  if (!SharesMemory()) GTEST_SKIP() << "a peer cannot write through a socket";
  const auto room = DeviceMemory(Stale());
  ASSERT_TRUE(
      a_->Send(SignatureOf(0), DeviceMemory(Payload(0, kSlotBytes)), {true, Copier::kSender}));
  ASSERT_EQ(b_->Peek(SignatureOf(0), room), nullptr);
  EXPECT_TRUE(b_->RevokePeerAccess());
  EXPECT_FALSE(a_->Flush(a_->SendPosition()));
  EXPECT_TRUE(Same(room.data(), Stale()));
}

TEST_P(SenderCopy, APeerThatStoppedInAReplyCannotWriteOnceDetached) {
  if (getpagesize() > 4096) GTEST_SKIP() << "with larger pages, a small reply goes through a slot";
  if (!SharesMemory() || GetParam().one_process)
    GTEST_SKIP() << "only a process writes and stops alone";
  // The output begins and ends within pages that hold other data too.
  constexpr size_t kLead = 100;
  const auto memory = DeviceMemory(Stale());
  const auto output = memory.subspan(kLead, kSlotBytes - 2 * kLead);
  const auto offer = [&](std::span<std::byte> part) {
    EXPECT_TRUE(a_->Send(SignatureOf(0), DeviceMemory(Payload(0, part.size())),
                         {.data = true, .reply = part.data(), .output = output}));
    return Await(*a_, *b_).reply;
  };
  for (const auto edge : {output.first(20000), output.last(20000)}) {
    EXPECT_EQ(offer(edge), nullptr);
    b_->Release(/*replied=*/false);
  }
  const auto middle = output.subspan(20000, 50000);
  std::byte* reply = offer(middle);
  ASSERT_NE(reply, nullptr);
  ASSERT_TRUE(b_->BeginPeerAccess());
  EXPECT_FALSE(a_->RevokePeerAccess());
  EXPECT_TRUE(a_->DetachPeer());
  EXPECT_TRUE(a_->RevokePeerAccess());
  std::memset(reply, 0, middle.size());
  EXPECT_TRUE(Same(memory.data(), Stale()));
  EXPECT_FALSE(device::ArenaOffsetOf(middle.data(), 1)) << "peers would read stale bytes";

  // Nor does it reach a later allocation.
  ASSERT_EQ(
      std::erase_if(allocations_, [&](const auto& held) { return held.get() == memory.data(); }),
      1U);
  const auto next = DeviceMemory(Stale());
  std::memset(reply, 0, middle.size());
  EXPECT_TRUE(Same(next.data(), Stale()));
  EXPECT_TRUE(device::ArenaOffsetOf(next.data(), next.size()));
}

TEST_P(SenderCopy, NoOtherProcessWritesToTheHeap) {
  if (!SharesMemory() || GetParam().one_process)
    GTEST_SKIP() << "no other process maps memory here";
  const auto room = Memory(/*on_heap=*/true, Stale());
  ASSERT_TRUE(
      a_->Send(SignatureOf(0), DeviceMemory(Payload(0, kSlotBytes)), {true, Copier::kSender}));
  const Message* message = b_->Peek(SignatureOf(0), room);
  ASSERT_NE(message, nullptr);
  a_->Progress();
  EXPECT_TRUE(Same(room.data(), Stale()));
  EXPECT_TRUE(Take(*b_, *message, room));
  EXPECT_TRUE(Same(room.data(), Payload(0, kSlotBytes)));
}

TEST_P(SenderCopy, ASenderThatHasAbortedIsNeitherWaitedForNorRead) {
  if (!SharesMemory()) GTEST_SKIP() << "a socket has no zero-copy";
  const auto room = DeviceMemory(Stale());
  ASSERT_TRUE(a_->Send(SignatureOf(0), Memory(/*on_heap=*/true, Payload(0, kSlotBytes)),
                       {true, Copier::kSender}));
  ASSERT_EQ(b_->Peek(SignatureOf(0), room), nullptr);
  EXPECT_TRUE(a_->RevokePeerAccess());
  const Message* message = b_->Peek(SignatureOf(0), room);
  ASSERT_NE(message, nullptr);
  EXPECT_FALSE(Take(*b_, *message, room));
  EXPECT_TRUE(Same(room.data(), Stale()));
}

TEST_P(SenderCopy, TheHeapIsStagedOnceTheKernelHasRefused) {
  if (const char* why = WhyNotForbid()) GTEST_SKIP() << why;
  std::thread([&] {
    ASSERT_TRUE(test::ForbidKernelCopies(/*all_threads=*/false));
    TryAll(kSlotBytes);
  }).join();
  ASSERT_TRUE(a_->Send(SignatureOf(0), Payload(0, kSlotBytes), {true, Copier::kSender}));
  EXPECT_EQ(Await(*a_, *b_).zero_copy, SharesMemory() && GetParam().one_process);
}

TEST_P(SenderCopy, TwoThreadsSendZeroCopyBothWays) { Race(false, false); }

TEST_P(SenderCopy, TwoThreadsGoOnWhenTheKernelStartsToRefuseOne) {
  if (const char* why = WhyNotForbid()) GTEST_SKIP() << why;
  Race(true, false);
}

TEST_P(SenderCopy, TwoThreadsGoOnWhenTheKernelStartsToRefuseBoth) {
  if (const char* why = WhyNotForbid()) GTEST_SKIP() << why;
  Race(true, true);
}

INSTANTIATE_TEST_SUITE_P(, SenderCopy, testing::ValuesIn(Backends()), NameOfBackend);

TEST(CmaCopier, LeavesAloneAProcessThatIsNotThePeer) {
  PeerIdentity own = {7, reinterpret_cast<uintptr_t>(&own)};
  const PeerIdentity other = {8, own.address};
  Bytes room(100);
  const auto address = reinterpret_cast<uintptr_t>(Payload(0, 100).data());
  CmaCopier to_other_process(getpid(), other);
  EXPECT_FALSE(to_other_process.Read(address, room));
  EXPECT_FALSE(to_other_process.usable());
  EXPECT_EQ(room, Bytes(100));
  if (!CmaCopier(getpid(), own).Read(address, room)) {
    GTEST_SKIP() << "this system forbids process_vm_readv";
  }
  EXPECT_TRUE(Same(room.data(), Payload(0, 100)));
}

}  // namespace
}  // namespace hcclx::transport
