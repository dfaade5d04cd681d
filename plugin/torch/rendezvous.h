// Makes a communicator of ranks that share one of PyTorch's stores.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "plugin/torch/group_state.h"

namespace hcclx::pytorch {

// Ranks wait for each other in the store, so that the group's timeout applies to a late one, not
// HCCL_CONNECT_TIMEOUT. Each key has one reader, which deletes it: a store outlives its groups, and
// a later group may have this one's name.
inline std::shared_ptr<GroupState> Rendezvous(c10d::Store& store, const std::string& name, int rank,
                                              int size, Milliseconds timeout) {
  const auto arrival_key = [](int of) { return c10::str("hcclx/v1/arrival-of-rank-", of); };
  const auto root_key = [](int of) { return c10::str("hcclx/v1/root-info-for-rank-", of); };
  const auto await = [&](const std::vector<std::string>& keys) {
    store.wait(keys, DeadlineAfter(timeout) == kNever ? c10d::Store::kNoTimeout : timeout);
  };

  BindThread();
  HcclRootInfo root{};
  if (rank == 0) {
    std::vector<std::string> arrivals;
    for (int peer = 1; peer < size; ++peer) arrivals.push_back(arrival_key(peer));
    try {
      if (size > 1) await(arrivals);
    } catch (const c10::Error& error) {
      std::vector<int64_t> absent;
      for (int peer = 1; peer < size; ++peer) {
        if (!store.check({arrival_key(peer)})) absent.push_back(peer);
      }
      Fail(
          c10::str("ranks ", at::IntArrayRef(absent),
                   " did not join the group within its timeout: ", error.what_without_backtrace()));
    }
    for (const std::string& key : arrivals) store.deleteKey(key);
    Check(api.HcclGetRootInfo(&root));
    const std::vector<uint8_t> bytes(std::begin(root.internal), std::end(root.internal));
    for (int peer = 1; peer < size; ++peer) store.set(root_key(peer), bytes);
  } else {
    store.set(arrival_key(rank), std::vector<uint8_t>{1});
    await({root_key(rank)});
    const std::vector<uint8_t> bytes = store.get(root_key(rank));
    store.deleteKey(root_key(rank));
    std::copy_n(bytes.begin(), std::min(bytes.size(), sizeof(root)), root.internal);
  }
  // Diagnoses use this name. An aborted group of the same name may linger, hence the suffix.
  HcclCommConfig config;
  HcclCommConfigInit(&config);
  const size_t suffix = std::hash<std::string_view>()({root.internal, sizeof(root.internal)});
  std::snprintf(config.hcclCommName, sizeof(config.hcclCommName), "pg_%.64s_%06zx", name.c_str(),
                suffix & 0xffffff);
  HcclComm comm = nullptr;
  Check(api.HcclCommInitRootInfoConfig(size, &root, rank, &config, &comm));
  return GroupState::Create(comm, timeout);
}

}  // namespace hcclx::pytorch
