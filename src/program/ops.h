#pragma once

#include <variant>

#include "program/ops/attention.h"
#include "program/ops/common.h"
#include "program/ops/conformer.h"
#include "program/ops/experts.h"
#include "program/ops/linear.h"
#include "program/ops/media.h"
#include "program/ops/outputs.h"
#include "program/ops/recurrent.h"
#include "program/ops/rows.h"

/// The op set. Ops are few and coarse, because speed comes from fusion. backends/reference defines
/// what each one means.
namespace kamerton {

using Op =
    std::variant<EmbedOp, NgramOp, UnfoldOp, LinearOp, AttentionOp, LatentAttentionOp, IndexOp,
                 NormOp, HadamardOp, MixOp, SpreadOp, RouteOp, ExpertsOp, ShortConvOp, SiluConvOp,
                 BlockConvOp, ScanOp, DeltaNetOp, CarryOp, SpliceOp, GatherOp, FoldOp, PointwiseOp,
                 SubsampleOp, RelativeAttentionOp, GluConvOp, KeepOutputsOp, SelectOp>;

}  // namespace kamerton
