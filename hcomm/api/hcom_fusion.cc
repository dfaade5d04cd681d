// Allreduce fusion: the split strategies, the planner and the fused call.
#include <span>

#include "base/data_type.h"
#include "hccl/hcclx_fusion.h"
#include "hccl/hcom.h"
#include "hcomm/api/boundary.h"
#include "hcomm/api/hcom_forward.h"
#include "hcomm/api/hcom_world.h"
#include "hcomm/api/operator_checks.h"
#include "hcomm/fusion/packing.h"
#include "hcomm/fusion/planner.h"

namespace hcclx {
namespace {

struct Layout {
  Runs inputs;
  Runs outputs;
  uint64_t count = 0;
};

absl::StatusOr<Layout> LayOut(std::span<const HcclxFusedTensor> tensors, size_t element_bytes) {
  Layout layout;
  for (const HcclxFusedTensor& tensor : tensors) {
    if (tensor.count > kMaxFusedCount - layout.count) {
      return Error(HCCL_E_PARA, "the tensors have more than ", kMaxFusedCount, " elements");
    }
    if (tensor.count > 0 && (tensor.input == nullptr || tensor.output == nullptr)) {
      return Error(HCCL_E_PTR, "tensor ", &tensor - tensors.data(), " has a null input or output");
    }
    absl::Status fits = CheckBuffer("its input", tensor.input, tensor.count * element_bytes);
    fits.Update(CheckBuffer("its output", tensor.output, tensor.count * element_bytes));
    if (!fits.ok())
      return Error(HCCL_E_PARA, "tensor ", &tensor - tensors.data(), ": ", fits.message());
    layout.inputs.Append(const_cast<void*>(tensor.input), tensor.count * element_bytes);
    layout.outputs.Append(tensor.output, tensor.count * element_bytes);
    layout.count += tensor.count;
  }
  return layout;
}

absl::Status FusedAllReduce(std::span<const HcclxFusedTensor> tensors, HcclDataType type,
                            HcclReduceOp op, void* workspace, uint64_t workspace_bytes,
                            HcclComm comm, aclrtStream handle) {
  if (SizeOf(type) == 0) return Error(HCCL_E_PARA, NameOf(type), " is not a data type");
  bool grouped = false;
  HCCLX_RETURN_IF_ERROR(Forwarded(HcclGroupStatusGet(&grouped)));
  if (grouped) {
    // The collective would be queued at HcclGroupEnd, after the copies of its results.
    return Error(HCCL_E_NOT_SUPPORT, "it cannot run between HcclGroupStart and HcclGroupEnd");
  }
  HCCLX_ASSIGN_OR_RETURN(Layout layout, LayOut(tensors, SizeOf(type)));
  const bool pack = layout.inputs.scattered();
  const bool unpack = layout.outputs.scattered();
  const auto reduce = [&, from = pack ? workspace : layout.inputs.start(),
                       to = unpack ? workspace : layout.outputs.start()] {
    return Forwarded(HcclAllReduce(from, to, layout.count, type, op, comm, handle));
  };
  if (!pack && !unpack) return reduce();

  HCCLX_REQUIRE(workspace);
  if (const uint64_t needed = layout.count * SizeOf(type); workspace_bytes < needed) {
    return Error(HCCL_E_PARA, "the workspace has ", workspace_bytes, " bytes but needs ", needed);
  }
  HCCLX_RETURN_IF_ERROR(CheckBuffer("the workspace", workspace, layout.count * SizeOf(type)));
  Target target;
  HCCLX_RETURN_IF_ERROR(target.Resolve(comm, handle));
  std::shared_ptr<Packing> packing;
  if (pack) {
    HCCLX_ASSIGN_OR_RETURN(packing, Packing::Enqueue(*target.stream, Packing::Direction::kPack,
                                                     std::move(layout.inputs), workspace));
  }
  if (absl::Status status = reduce(); !status.ok()) {
    if (packing) packing->Cancel();  // The caller of a refused call may free its memory at once.
    return status;
  }
  if (!unpack) return absl::OkStatus();
  return Packing::Enqueue(*target.stream, Packing::Direction::kUnpack, std::move(layout.outputs),
                          workspace)
      .status();
}

}  // namespace

extern "C" {

HcclResult HcomSetGradFusionByIndex(const char* group, uint32_t segmentNum,
                                    const uint32_t* indexList) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(indexList);
    HCCLX_RETURN_IF_ERROR(CheckLastIndexes({indexList, segmentNum}));
    return HcomWorld::Get().ChangeSplit(group, [&](SplitStrategy& split) {
      split.last_indexes.assign(indexList, indexList + segmentNum);
    });
  });
}

HcclResult HcomSetGradFusionBySize(const char* group, uint32_t segmentNum, const float* sizeList) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(sizeList);
    HCCLX_RETURN_IF_ERROR(CheckPercentages({sizeList, segmentNum}));
    return HcomWorld::Get().ChangeSplit(group, [&](SplitStrategy& split) {
      split.percentages.assign(sizeList, sizeList + segmentNum);
    });
  });
}

HcclResult HcclxPlanFusion(const HcclxFusionNode* nodes, uint32_t nodeNum, uint64_t bufferBytes,
                           uint32_t* bucketOfNode, uint32_t* bucketNum) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(bucketNum);
    if (nodeNum > 0) {
      HCCLX_REQUIRE(nodes);
      HCCLX_REQUIRE(bucketOfNode);
    }
    HCCLX_ASSIGN_OR_RETURN(const std::vector<Bucket> buckets,
                           PlanFusion({nodes, nodeNum}, HcomWorld::Get().splits(), bufferBytes));
    for (size_t bucket = 0; bucket < buckets.size(); ++bucket) {
      for (const uint32_t node : buckets[bucket]) bucketOfNode[node] = bucket;
    }
    *bucketNum = buckets.size();
    return absl::OkStatus();
  });
}

HcclResult HcclxFusedAllReduce(const HcclxFusedTensor* tensors, uint32_t tensorNum,
                               HcclDataType dataType, HcclReduceOp op, void* workspace,
                               uint64_t workspaceBytes, HcclComm comm, aclrtStream stream) {
  return HcclCall(__func__, [&]() -> absl::Status {
    if (tensorNum > 0) HCCLX_REQUIRE(tensors);
    return FusedAllReduce({tensors, tensorNum}, dataType, op, workspace, workspaceBytes, comm,
                          stream);
  });
}

}  // extern "C"
}  // namespace hcclx
