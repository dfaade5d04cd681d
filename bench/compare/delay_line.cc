// Passes every frame between two tap devices after a delay, where the kernel may have no netem.
//
//   delay_line TAP TAP MILLISECONDS
#include <fcntl.h>
#include <linux/if_tun.h>
#include <malloc.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <string>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

struct Frame {
  Clock::time_point due;
  int to;
  std::string bytes;
};

// With offloads a frame holds up to 64 KiB. Frames of 1,500 bytes would cost more than the job.
int OpenTap(const char* name) {
  ifreq request{};
  request.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR;
  std::snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", name);
  const int tap = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (tap < 0 || ioctl(tap, TUNSETIFF, &request) != 0 ||
      ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) != 0) {
    std::perror(name);
    std::exit(1);
  }
  return tap;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::fputs("usage: delay_line TAP TAP MILLISECONDS\n", stderr);
    return 2;
  }
  std::array<pollfd, 2> taps = {{{OpenTap(argv[1]), POLLIN}, {OpenTap(argv[2]), POLLIN}}};
  const std::chrono::milliseconds delay(std::strtol(argv[3], nullptr, 10));
  // A wire does not wait for a core. Without the right to this priority, delays are less exact.
  const sched_param priority = {.sched_priority = 1};
  sched_setscheduler(0, SCHED_FIFO, &priority);
  mallopt(M_TRIM_THRESHOLD, 1 << 30);  // Or every burst would fault its pages in again.
  std::vector<char> buffer(128 << 10);
  std::deque<Frame> frames;
  while (true) {
    for (size_t side = 0; side < taps.size(); ++side) {
      if ((taps[side].revents & POLLERR) != 0) return 0;  // The device has been deleted.
      const ssize_t bytes = read(taps[side].fd, buffer.data(), buffer.size());
      if (bytes <= 0) continue;
      frames.push_back(
          {Clock::now() + delay, taps[1 - side].fd, std::string(buffer.data(), bytes)});
    }
    for (; !frames.empty() && frames.front().due <= Clock::now(); frames.pop_front()) {
      const Frame& frame = frames.front();
      if (write(frame.to, frame.bytes.data(), frame.bytes.size()) < 0) std::perror("a lost frame");
    }
    const auto wait = frames.empty() ? Clock::duration() : frames.front().due - Clock::now();
    const timespec limit = {
        .tv_nsec = std::clamp<int64_t>(wait / std::chrono::nanoseconds(1), 0, 999'999'999)};
    ppoll(taps.data(), taps.size(), frames.empty() ? nullptr : &limit, nullptr);
  }
}
