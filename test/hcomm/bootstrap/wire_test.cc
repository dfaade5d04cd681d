// Fuzzes what decodes a peer's bytes, from behind the secret that keeps other programs from it.
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <thread>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/hash.h"
#include "hcomm/bootstrap/identity.h"
#include "hcomm/bootstrap/rendezvous.pb.h"
#include "hcomm/bootstrap/rendezvous_client.h"
#include "hcomm/bootstrap/rendezvous_server.h"
#include "test/hcomm/bootstrap/support.h"
#include "test/support/sanitizers.h"
#include "transport/net/framed_connection.h"
#include "transport/transport.h"

namespace hcclx::bootstrap {
namespace {

constexpr int kPatienceMs = 60'000;

template <typename Value>
std::string BytesOf(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string Frame(const std::string& body) { return BytesOf<uint32_t>(body.size()) + body; }

std::string Spoil(const std::string& bytes, std::mt19937& random) {
  const std::string extremes[] = {BytesOf(0), BytesOf(~0U), "\xff\xff\xff\xff\x0f", "\x01", "\x7f"};
  return Mutate(bytes, extremes, random);
}

// Spoils the framing or what is framed.
std::string SpoiltFrame(const wire::Rendezvous& message, std::mt19937& random) {
  const std::string body = message.SerializeAsString();
  switch (random() % 4) {
    case 0:
      return Frame(body);
    case 1:
      return Spoil(Frame(body), random);
    default:
      return Frame(Spoil(body, random));
  }
}

transport::Address NewAddress() {
  return {.local_name = absl::StrCat(transport::LocalNamePrefix(), "test.", RandomId())};
}

void Send(const Fd& socket, const std::string& bytes) {
  send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

// A socket that has greeted the rendezvous.
Fd Call(const transport::Address& address) {
  transport::Reactor reactor;
  Fd socket;
  const auto keep = [&](transport::FramedConnection& connection) {
    socket = Fd(dup(connection.socket().get()));
    reactor.Stop();
  };
  const auto connection = transport::FramedConnection::Dial(
      reactor, {address, {.purpose = transport::Hello::kRendezvous}},
      {.on_close = [&](auto&, const auto&) { reactor.Stop(); }, .on_connect = keep});
  reactor.Run();
  EXPECT_TRUE(socket);
  return socket;
}

void AwaitInput(const Fd& socket) {
  pollfd watched{socket.get(), POLLIN};
  ASSERT_EQ(poll(&watched, 1, kPatienceMs), 1);
}

// Empty if the other end hangs up first.
std::string Receive(const Fd& socket, size_t size) {
  std::string bytes(size, '\0');
  for (size_t done = 0; done < size;) {
    AwaitInput(socket);
    const ssize_t got = recv(socket.get(), &bytes[done], size - done, 0);
    if (got <= 0) return "";
    done += got;
  }
  return bytes;
}

bool ReceiveMessage(const Fd& socket, wire::Rendezvous& message) {
  uint32_t length = 0;
  const std::string prefix = Receive(socket, sizeof(length));
  std::memcpy(&length, prefix.data(), prefix.size());
  return length != 0 && message.ParseFromString(Receive(socket, length));
}

TEST(Wire, TheRendezvousAnswersOrDropsAnyJoin) {
  std::mt19937 random(1);
  int peer_tables = 0;
  int failures = 0;
  for (int batch = 0; batch < 3; ++batch) {
    // A failed server lingers, so many are ended together.
    constexpr int kServers = 100;
    for (int id = 0; id < kServers; ++id) {
      const transport::Address address = NewAddress();
      std::vector<Fd> listeners;
      listeners.push_back(transport::Listen(address).value());
      ServeRendezvous(id, std::move(listeners), {}, std::chrono::milliseconds(kPatienceMs));
      wire::Rendezvous message;
      message.mutable_join()->set_size(random() % 4 == 0 ? random() % 4 - 1 : 1);
      message.mutable_join()->set_rank(random() % 4 == 0 ? random() % 4 - 2 : 0);
      message.mutable_join()->mutable_member()->set_host_name("host");
      const Fd socket = Call(address);
      Send(socket, SpoiltFrame(message, random));
      message.set_out_of_time(true);
      Send(socket, SpoiltFrame(message, random));
      shutdown(socket.get(), SHUT_WR);
      while (ReceiveMessage(socket, message)) {
        EXPECT_EQ(message.peer_table().members_size(), message.has_peer_table() ? 1 : 0);
        peer_tables += message.has_peer_table();
        failures += message.has_failure();
      }
    }
    for (int id = 0; id < kServers; ++id) EndRendezvous(id);
  }
  EXPECT_GT(peer_tables, 20);
  EXPECT_GT(failures, 10);
}

TEST(Wire, ThePeerTableGivesTheRoundTripToOtherHosts) {
  if (test::kEmulated) GTEST_SKIP() << "QEMU passes on only the start of TCP_INFO";
  for (const std::string& host : {HostId(), std::string("elsewhere")}) {
    std::vector<Fd> listeners;
    listeners.push_back(transport::Listen({.ip = "127.0.0.1"}).value());
    const transport::Address address = transport::LocalAddressOf(listeners[0]);
    ServeRendezvous(1, std::move(listeners), {}, std::chrono::milliseconds(kPatienceMs));
    const Fd socket = Call(address);
    wire::Rendezvous message;
    message.mutable_join()->set_size(1);
    message.mutable_join()->mutable_member()->set_host_id(host);
    Send(socket, Frame(message.SerializeAsString()));
    while (!message.has_peer_table()) ASSERT_TRUE(ReceiveMessage(socket, message));
    EXPECT_EQ(message.peer_table().round_trip_us() > 0, host != HostId());
    EndRendezvous(1);
  }
}

TEST(Wire, ACallerThatACrowdedListenerDropsCallsAgain) {
  std::vector<Fd> listeners;
  listeners.push_back(transport::Listen({.ip = "127.0.0.1"}).value());
  const transport::Address address = transport::LocalAddressOf(listeners[0]);
  std::thread server([&] {
    for (int dropped = 0; dropped < 3; ++dropped) {
      AwaitInput(listeners[0]);
      EXPECT_TRUE(transport::Accept(listeners[0]));
    }
    ServeRendezvous(1, std::move(listeners), {}, std::chrono::milliseconds(kPatienceMs));
  });
  Call(address);
  server.join();
  EndRendezvous(1);
}

TEST(Wire, RanksOfOneControlGroupShareItsQuota) {
  const transport::Address address = NewAddress();
  const Fd listener = transport::Listen(address).value();
  // Ranks 0 and 1 share one core's time on a machine that has many, and rank 2 has its own.
  for (const int rank : {0, 2}) {
    const std::jthread server([&] {
      AwaitInput(listener);
      const Fd socket = transport::Accept(listener);
      wire::Rendezvous heard;
      Receive(socket, sizeof(transport::Hello));
      ASSERT_TRUE(ReceiveMessage(socket, heard));
      wire::Rendezvous message;
      message.mutable_peer_table()->mutable_salt()->resize(sizeof(transport::Nonce));
      for (int index = 0; index < 3; ++index) {
        wire::Member& member = *message.mutable_peer_table()->add_members();
        member.set_cpus(std::string(8, '\xff'));
        member.set_cpu_quota(1);
        member.set_cpu_group(1 + index / 2);
        if (index == rank) member.set_local_name(heard.join().member().local_name());
      }
      Send(socket, Frame(message.SerializeAsString()));
    });
    const PeerTable peer_table =
        JoinRendezvous({.addresses = {address}, .local_ip = "127.0.0.1", .size = 3}, {})
            .value()
            .peer_table;
    EXPECT_EQ(peer_table.most_ranks_per_core, 2);
    EXPECT_EQ(peer_table.oversubscribed_here, rank == 0);
  }
}

void AnswerBadly(const Fd& listener, std::mt19937& random) {
  AwaitInput(listener);
  const Fd socket = transport::Accept(listener);
  wire::Rendezvous heard;
  Receive(socket, sizeof(transport::Hello));
  ASSERT_TRUE(ReceiveMessage(socket, heard));
  wire::Rendezvous message;
  message.set_host("rank 1");
  Send(socket, Frame(message.SerializeAsString()));
  if (random() % 4 == 0) {
    message.mutable_failure()->set_code(static_cast<int32_t>(random() % 4 - 1));
  } else {
    wire::PeerTable& peer_table = *message.mutable_peer_table();
    peer_table.mutable_salt()->resize(random() % 4 == 0 ? random() % 40 : sizeof(transport::Nonce));
    peer_table.add_members()->set_local_name(heard.join().member().local_name());
    peer_table.add_members()->set_cpus(std::string(random() % 200, '\1'));
  }
  Send(socket, SpoiltFrame(message, random));
}

TEST(Wire, ARankTakesOnlyAPeerTableThatFitsItsJob) {
  std::mt19937 random(1);
  const transport::Address address = NewAddress();
  const Fd listener = transport::Listen(address).value();
  int joined = 0;
  for (int round = 0; round < 1000; ++round) {
    const std::jthread server([&] { AnswerBadly(listener, random); });
    const auto bootstrap =
        JoinRendezvous({.addresses = {address}, .local_ip = "127.0.0.1", .size = 2}, {});
    ASSERT_EQ(HcclCodeOf(bootstrap.status()) == HCCL_SUCCESS, bootstrap.ok());
    if (!bootstrap.ok()) continue;
    ASSERT_EQ(bootstrap->peer_table.members.size(), 2U);
    ASSERT_EQ(bootstrap->peer_table.rank, 0U);
    ++joined;
  }
  EXPECT_GT(joined, 100);
}

TEST(Wire, ATcpLinkNeverDeliversMoreThanASlot) {
  constexpr uint32_t kMagic = 0x31584c48;
  constexpr uint32_t kSlot = 10'000;
  const transport::Endpoint self = {.rank = 1};
  const transport::Endpoint peer = {.rank = 0};
  std::mt19937 random(1);
  const Fd listener = transport::Listen({.ip = "127.0.0.1"}).value();
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof(storage);
  ASSERT_EQ(getsockname(listener.get(), address, &length), 0);
  transport::Reactor reactor;
  transport::LinkConnector connector(reactor, self, {}, {});
  const std::jthread service([&] { reactor.Run(); });
  const absl::Cleanup stop = [&] { reactor.Stop(); };
  int delivered = 0;
  for (int round = 0; round < 2000; ++round) {
    std::vector<std::byte> into(random() % 2 == 0 ? random() % 8 : kSlot - 8 + random() % 16);
    const std::string header =
        BytesOf(kMagic) + BytesOf<uint32_t>(into.size()) + BytesOf(transport::Signature());
    std::string stream;
    for (int message = 0; message < 3; ++message) {
      stream += random() % 2 == 0 ? header : Spoil(header, random);
      stream.append(into.size(), 'x');
    }
    Fd caller(socket(AF_INET, SOCK_STREAM, 0));
    ASSERT_EQ(connect(caller.get(), address, length), 0);
    AwaitInput(listener);
    reactor.Post([&] { connector.Accept({}, peer, transport::Accept(listener)); });
    Receive(caller, 1);
    Send(std::exchange(caller, Fd()), stream);
    const auto link = transport::ConnectTcp(connector, {self, peer, 0, 0, kSlot});
    while (!link->Open()) std::this_thread::yield();
    connector.Forget(0);
    for (const Deadline end = After(std::chrono::milliseconds(kPatienceMs));
         link->failure().ok() && Clock::now() < end;) {
      const transport::Message* message = link->Peek({}, into);
      if (message == nullptr) continue;
      ASSERT_LE(message->bytes, kSlot);
      const std::string payload(reinterpret_cast<const char*>(message->data), message->bytes);
      ASSERT_NE(stream.find(payload), stream.npos);
      link->Release(/*replied=*/false);
      ++delivered;
    }
    ASSERT_EQ(HcclCodeOf(link->failure()), HCCL_E_TCP_TRANSFER);
  }
  EXPECT_GT(delivered, 500);
}

}  // namespace
}  // namespace hcclx::bootstrap
