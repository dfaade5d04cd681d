#pragma once

#include <functional>
#include <thread>

namespace hcclx::inline base {

// Starts a thread that takes none of the program's signals. `name` has at most 15 characters.
// Throws std::system_error, which names the limits to raise, if there is no room for one.
std::thread StartThread(const char* name, std::function<void()> body);

}  // namespace hcclx::inline base
