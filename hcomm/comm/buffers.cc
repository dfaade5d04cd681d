#include "hcomm/comm/buffers.h"

#include <algorithm>
#include <bit>
#include <span>

namespace hcclx::comm {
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
executor::Layout EqualChunks(const void* buffer, uint64_t bytes, uint32_t chunks) {
  if (chunks == 1) return {Writable(buffer), 0, bytes, bytes};
  const uint64_t lines = (bytes + kChunkAlignment - 1) / kChunkAlignment;
  const uint64_t stride = (lines + chunks - 1) / chunks * kChunkAlignment;
  return {Writable(buffer), stride, std::min(stride, bytes), bytes};
}

executor::Layout Blocks(const void* buffer, uint64_t block_bytes, uint32_t blocks) {
  return {Writable(buffer), blocks > 1 ? block_bytes : 0, block_bytes, block_bytes * blocks};
}

executor::Layout Uneven(const void* buffer, std::span<const executor::Layout::Extent> extents) {
  executor::Layout layout = {.base = Writable(buffer), .extents = extents.data()};
  for (const auto [offset, bytes] : extents) {
    layout.chunk_bytes = std::max(layout.chunk_bytes, bytes);
    layout.total_bytes = std::max(layout.total_bytes, offset + bytes);
  }
  return layout;
}

// Whether `single` is exactly the rank's own block of `many`, and touches no other.
bool IsOwnBlock(const executor::Layout& single, const executor::Layout& many, uint32_t rank,
                uint32_t ranks) {
  if (single.base != many.base + many.Of(rank).offset) return false;
  for (uint32_t other = 0; many.extents != nullptr && other < ranks; ++other) {
    const auto [offset, bytes] = many.Of(other);
    if (other != rank && Overlap(single.base, single.total_bytes, many.base + offset, bytes)) {
      return false;
    }
  }
  return true;
}

bool IsInPlace(const OperationTraits& traits, uint32_t rank, const executor::BoundCall& bound) {
  const uint32_t chunks = bound.plan->chunks;
  if (traits.Has(kInputBlocks))
    return !traits.Has(kOutputBlocks) && IsOwnBlock(bound.output, bound.input, rank, chunks);
  if (traits.Has(kOutputBlocks)) return IsOwnBlock(bound.input, bound.output, rank, chunks);
  return bound.input.base == bound.output.base;
}

[[gnu::noinline]] void ResolveOverlap(const OperationTraits& traits, uint32_t rank,
                                      executor::BoundCall& bound,
                                      std::unique_ptr<CallBuffers>& call_buffers) {
  bound.in_place = IsInPlace(traits, rank, bound);
  if (bound.in_place) return;
  if (!call_buffers) call_buffers = std::make_unique<CallBuffers>();
  // Only the blocks are the user's to read: what lies between them may not even be mapped.
  if (traits.Has(kUneven) && traits.Has(kInputBlocks)) {
    call_buffers->pieces = call_buffers->input;
    bound.input.total_bytes = 0;
    for (executor::Layout::Extent& extent : call_buffers->input) {
      extent.offset =
          std::exchange(bound.input.total_bytes, bound.input.total_bytes + extent.bytes);
    }
  } else {
    call_buffers->pieces = {{0, bound.input.total_bytes}};
  }
  call_buffers->copy.resize(bound.input.total_bytes);
  call_buffers->original = std::exchange(bound.input.base, call_buffers->copy.data());
}

}  // namespace

bool CallBuffers::CopyInput(executor::TileIo& io) {
  std::byte* to = copy.data();
  for (const auto [offset, bytes] : pieces) {
    if (io.Copy(to, original + offset, bytes, StorePolicy::kCached) != WaitReason::Kind::kNone)
      return false;
    to += bytes;
  }
  return true;
}

executor::BoundCall LayOutChunks(const CollectiveArguments& arguments, const SelectedPlan& selected,
                                 std::unique_ptr<CallBuffers>& call_buffers) {
  const OperationTraits& traits = TraitsOf(arguments.operation);
  const auto shift = static_cast<uint8_t>(std::countr_zero(SizeOf(arguments.type)));
  const uint64_t bytes = arguments.count << shift;
  const uint32_t chunks = selected.plan->chunks;
  executor::Layout input, output;
  if (traits.Has(kUneven)) {
    input = Uneven(arguments.send, call_buffers->input);
    output = Uneven(arguments.receive, call_buffers->output);
    if (!traits.Has(kInputBlocks)) input.total_bytes = input.Of(selected.rank).bytes;
    if (!traits.Has(kOutputBlocks)) output.total_bytes = output.Of(selected.rank).bytes;
  } else if (traits.Has(kInputBlocks | kOutputBlocks)) {
    input = Blocks(arguments.send, bytes, traits.Has(kInputBlocks) ? chunks : 1);
    output = Blocks(arguments.receive, bytes, traits.Has(kOutputBlocks) ? chunks : 1);
  } else {
    output = input = EqualChunks(arguments.send, bytes, chunks);
    output.base = Writable(arguments.receive);
  }
  executor::BoundCall bound = {.plan = selected.plan,
                               .input = input,
                               .output = output,
                               .longest_chunk = std::max(input.chunk_bytes, output.chunk_bytes),
                               .kernel = arguments.kernel,
                               .signature = SignatureOf(arguments, selected.algorithm),
                               .element_shift = shift,
                               .count_per_pair = arguments.operation == Operation::kAllToAllV,
                               .stores = StorePolicyFor(output.total_bytes)};
  // Away from the root, one buffer of a rooted call may be unused.
  const bool has_both = !traits.Has(kRooted) || !traits.Has(kReduces | kInputBlocks) ||
                        selected.rank == arguments.root;
  if (has_both && Overlap(input.base, input.total_bytes, output.base, output.total_bytes)) {
    ResolveOverlap(traits, selected.rank, bound, call_buffers);
  }
  return bound;
}

}  // namespace hcclx::comm
