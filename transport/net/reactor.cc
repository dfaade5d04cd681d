#include "transport/net/reactor.h"

#include "base/log.h"
#include "transport/net/asio.h"

namespace hcclx::transport {

std::string Reactor::Traffic::ToString() const {
  return absl::StrCat("sent ", bytes_sent, " bytes in ", messages_sent, " messages, and received ",
                      bytes_received, " bytes in ", messages_received);
}

Reactor::Reactor() : context_(std::make_unique<Context>()) {
  // The first timer or socket makes Asio open its descriptors.
  try {
    const StdioGuard guard;
    const asio::steady_timer timer(context_->get_executor());
  } catch (const boost::system::system_error& error) {
    throw std::system_error(error.code().value(), std::generic_category(),
                            "cannot start an event loop" + LimitHint(error.code().value()));
  }
}

Reactor::~Reactor() = default;

void Reactor::Run() {
  const auto work = asio::make_work_guard(context_->get_executor());
  while (!context_->stopped()) {
    try {
      context_->run();
    } catch (const std::exception& exception) {
      Log(LogLevel::kError, "a control message was lost: ", exception.what());
    }
  }
}

void Reactor::Stop() { context_->stop(); }

void Reactor::Post(Action action) { asio::post(context_->get_executor(), std::move(action)); }

void Reactor::After(Duration delay, Action action) {
  auto timer = std::make_shared<asio::steady_timer>(context_->get_executor(), delay);
  timer->async_wait([timer, action = std::move(action)](auto) { action(); });
}

}  // namespace hcclx::transport
