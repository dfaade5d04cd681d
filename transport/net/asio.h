// Asio, for the sources that do the control plane's I/O. Slow to compile: include it in no header.
#pragma once

// Boost 1.74 forgets <utility>, and does not know that Clang has standard coroutines.
#include <tuple>
#include <utility>
#define BOOST_ASIO_HAS_CO_AWAIT 1
#define BOOST_ASIO_HAS_STD_COROUTINE 1

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>

#include "transport/net/reactor.h"
#include "transport/net/socket.h"

namespace hcclx::transport {

namespace asio = boost::asio;
using asio::awaitable;
using asio::use_awaitable;
using boost::system::error_code;

struct Reactor::Context : asio::io_context {
  Context() : io_context(/*concurrency_hint=*/1) {}
};

// Asio's operations on a descriptor that stays an Fd's, so that a forked child closes it.
class Socket : public asio::generic::stream_protocol::socket {
 public:
  explicit Socket(Reactor& reactor, Fd fd = {}) : basic_stream_socket(reactor.context()) {
    Reset(std::move(fd));
  }
  ~Socket() { Reset(); }

  // Cancels what is in progress, and returns the previous descriptor.
  Fd Reset(Fd fd = {}) {
    error_code ignored;
    release(ignored);
    if (fd) assign({AF_UNSPEC, 0}, fd.get());
    std::ignore = non_blocking(true, ignored);
    return std::exchange(fd_, std::move(fd));
  }

  const Fd& fd() const { return fd_; }

 private:
  Fd fd_;
};

inline void Spawn(Reactor& reactor, awaitable<void> coroutine) {
  asio::co_spawn(reactor.context().get_executor(), std::move(coroutine),
                 [](const std::exception_ptr& thrown) {
                   if (thrown) std::rethrow_exception(thrown);
                 });
}

// As a completion token, stores an error instead of throwing it.
inline auto Into(error_code& error) { return asio::redirect_error(use_awaitable, error); }

inline awaitable<void> Sleep(Duration delay) {
  asio::steady_timer timer(co_await asio::this_coro::executor, delay);
  co_await timer.async_wait(use_awaitable);
}

// Connects and proves the secret. HCCL_E_NOT_FOUND if nobody listens there, or if the listener goes
// away meanwhile; HCCL_E_PARA if it refuses, or does not know the secret.
awaitable<absl::Status> Connect(Socket& socket, ConnectRequest connector);

}  // namespace hcclx::transport
