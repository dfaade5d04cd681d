#include "hcomm/comm/buffers.h"

#include <algorithm>
#include <bit>
#include <span>

#include "base/data_type.h"

namespace hcclx {
namespace {

// Ranks that write neighbouring chunks of one buffer then share no cache line.
constexpr uint64_t kChunkAlignment = 64;

bool Overlap(const std::byte* first, uint64_t first_bytes, const std::byte* second,
             uint64_t second_bytes) {
  const auto one = reinterpret_cast<uintptr_t>(first);
  const auto other = reinterpret_cast<uintptr_t>(second);
  return std::max(one, other) < std::min(one + first_bytes, other + second_bytes);
}

// The buffer cut into equal chunks.
Layout Whole(const void* buffer, uint64_t bytes, uint32_t chunks) {
  if (chunks == 1) return {Writable(buffer), 0, bytes, bytes};
  const uint64_t lines = (bytes + kChunkAlignment - 1) / kChunkAlignment;
  const uint64_t stride = (lines + chunks - 1) / chunks * kChunkAlignment;
  return {Writable(buffer), stride, std::min(stride, bytes), bytes};
}

Layout Blocks(const void* buffer, uint64_t block_bytes, uint32_t blocks) {
  return {Writable(buffer), blocks > 1 ? block_bytes : 0, block_bytes, block_bytes * blocks};
}

Layout Uneven(const void* buffer, std::span<const Layout::Extent> extents) {
  Layout layout = {.base = Writable(buffer), .extents = extents.data()};
  for (const auto [offset, bytes] : extents) {
    layout.chunk_bytes = std::max(layout.chunk_bytes, bytes);
    layout.total_bytes = std::max(layout.total_bytes, offset + bytes);
  }
  return layout;
}

// Whether `single` is exactly the rank's own block of `many`, and touches no other.
bool IsOwnBlock(const Layout& single, const Layout& many, uint32_t rank, uint32_t ranks) {
  if (single.base != many.base + many.Of(rank).offset) return false;
  for (uint32_t other = 0; many.extents != nullptr && other < ranks; ++other) {
    const auto [offset, bytes] = many.Of(other);
    if (other != rank && Overlap(single.base, single.total_bytes, many.base + offset, bytes)) {
      return false;
    }
  }
  return true;
}

bool IsInPlace(Operation operation, uint32_t rank, const Job& job) {
  switch (operation) {
    case Operation::kReduceScatter:
    case Operation::kReduceScatterV:
    case Operation::kScatter:
      return IsOwnBlock(job.output, job.input, rank, job.plan->chunks);
    case Operation::kAllGather:
    case Operation::kAllGatherV:
      return IsOwnBlock(job.input, job.output, rank, job.plan->chunks);
    case Operation::kAllToAll:
    case Operation::kAllToAllV:
      return false;
    default:
      return job.input.base == job.output.base;
  }
}

[[gnu::noinline]] void ResolveOverlap(Operation operation, uint32_t rank, Job& job,
                                      std::unique_ptr<Baggage>& baggage) {
  job.in_place = IsInPlace(operation, rank, job);
  if (job.in_place) return;
  if (!baggage) baggage = std::make_unique<Baggage>();
  // Only the blocks are the user's to read: what lies between them may not even be mapped.
  const bool scattered =
      operation == Operation::kReduceScatterV || operation == Operation::kAllToAllV;
  if (scattered) {
    baggage->pieces = baggage->input;
    job.input.total_bytes = 0;
    for (Layout::Extent& extent : baggage->input) {
      extent.offset = std::exchange(job.input.total_bytes, job.input.total_bytes + extent.bytes);
    }
  } else {
    baggage->pieces = {{0, job.input.total_bytes}};
  }
  baggage->copy.resize(job.input.total_bytes);
  baggage->original = std::exchange(job.input.base, baggage->copy.data());
}

}  // namespace

bool Baggage::CopyInput(const GpuSteps* gpu) {
  std::byte* to = copy.data();
  for (const auto [offset, bytes] : pieces) {
    if (!Copy(gpu, to, original + offset, bytes, Stores::kCached)) return false;
    to += bytes;
  }
  return true;
}

Job LayOutChunks(const CollectiveArguments& arguments, const Route& route,
                 std::unique_ptr<Baggage>& baggage) {
  const Operation operation = arguments.operation;
  const auto shift = static_cast<uint8_t>(std::countr_zero(SizeOf(arguments.type)));
  const uint64_t bytes = arguments.count << shift;
  const uint32_t chunks = route.plan->chunks;
  Layout input, output;
  switch (operation) {
    case Operation::kScatter:
    case Operation::kReduceScatter:
      input = Blocks(arguments.send, bytes, chunks);
      output = Blocks(arguments.receive, bytes, 1);
      break;
    case Operation::kAllGather:
    case Operation::kAllToAll:
      input = Blocks(arguments.send, bytes, operation == Operation::kAllGather ? 1 : chunks);
      output = Blocks(arguments.receive, bytes, chunks);
      break;
    case Operation::kReduceScatterV:
    case Operation::kAllGatherV:
    case Operation::kAllToAllV:
      input = Uneven(arguments.send, baggage->input);
      output = Uneven(arguments.receive, baggage->output);
      if (operation == Operation::kAllGatherV) input.total_bytes = input.Of(route.rank).bytes;
      if (operation == Operation::kReduceScatterV) output.total_bytes = output.Of(route.rank).bytes;
      break;
    default:
      output = input = Whole(arguments.send, bytes, chunks);
      output.base = Writable(arguments.receive);
  }
  Job job = {.plan = route.plan,
             .input = input,
             .output = output,
             .longest_chunk = std::max(input.chunk_bytes, output.chunk_bytes),
             .kernel = arguments.kernel,
             .signature = SignatureOf(arguments, route.algorithm),
             .element_shift = shift,
             .count_per_pair = operation == Operation::kAllToAllV,
             .stores = StoresFor(output.total_bytes)};
  if (Overlap(input.base, input.total_bytes, output.base, output.total_bytes)) {
    const bool only_root_has_both =
        operation == Operation::kScatter || operation == Operation::kReduce;
    if (!only_root_has_both || route.rank == arguments.root) {
      ResolveOverlap(operation, route.rank, job, baggage);
    }
  }
  return job;
}

}  // namespace hcclx
