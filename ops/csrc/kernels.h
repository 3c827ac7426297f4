// Every kernel, written once. Each instruction set's source file includes this inside its own namespace,
// after the standard headers, so that no shared inline function is compiled for a CPU that may be absent.

#include "simd.h"
#include "functions.h"
#include "operands.h"
#include "quantize.h"
#include "packing.h"
#include "linear.h"
#include "word_products.h"
#include "rowwise.h"
#include "attention_tiles.h"
#include "attention.h"
#include "sampling.h"
#include "adapters.h"
#include "experts.h"
#include "gradients.h"
#include "recurrence.h"
#include "exchange.h"

template <class Arguments>
void run_as(const Op& op, Worker& worker) {
  const Arguments& arguments = *static_cast<const Arguments*>(op.arguments);
  if (*arguments.rows > 0) run(arguments, worker);
}

void execute(const Op& op, Worker& worker) {
  switch (op.kind) {
    case kPack: return run_as<Pack>(op, worker);
    case kEmbed: return run_as<Embed>(op, worker);
    case kLinear: return run_as<Linear>(op, worker);
    case kHeadLinear: return run_as<HeadLinear>(op, worker);
    case kNormalize: return run_as<Normalize>(op, worker);
    case kActivate: return run_as<Activate>(op, worker);
    case kGather: return run_as<Gather>(op, worker);
    case kStore: return run_as<Store>(op, worker);
    case kAttend: return run_as<Attend>(op, worker);
    case kSample: return run_as<Sample>(op, worker);
    case kShrink: return run_as<Shrink>(op, worker);
    case kExpand: return run_as<Expand>(op, worker);
    case kAdd: return run_as<Add>(op, worker);
    case kScale: return run_as<Scale>(op, worker);
    case kRoute: return run_as<Route>(op, worker);
    case kGroupByExpert: return run_as<GroupByExpert>(op, worker);
    case kExpertLinear: return run_as<ExpertLinear>(op, worker);
    case kCombineExperts: return run_as<CombineExperts>(op, worker);
    case kMatrixProducts: return run_as<MatrixProducts>(op, worker);
    case kAttentionGradient: return run_as<AttentionGradient>(op, worker);
    case kNormGradient: return run_as<NormGradient>(op, worker);
    case kSwigluGradient: return run_as<SwigluGradient>(op, worker);
    case kSoftmaxStatistics: return run_as<SoftmaxStatistics>(op, worker);
    case kSoftmaxGradient: return run_as<SoftmaxGradient>(op, worker);
    case kAllReduce: return run_as<AllReduce>(op, worker);
    case kAllGather: return run_as<AllGather>(op, worker);
    case kAllToAll: return run_as<AllToAll>(op, worker);
    case kPlanDispatch: return run_as<PlanDispatch>(op, worker);
    case kAddExpertBiases: return run_as<AddExpertBiases>(op, worker);
    case kCopyRuns: return run_as<CopyRuns>(op, worker);
    case kConvolve: return run_as<Convolve>(op, worker);
    case kScan: return run_as<Scan>(op, worker);
    case kGatedNorm: return run_as<GatedNorm>(op, worker);
    case kScanGradient: return run_as<ScanGradient>(op, worker);
  }
}

extern const InstructionSet instruction_set{execute, kPanel, kRows};
