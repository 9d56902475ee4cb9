#pragma once

#include "base/loop.h"
#include "client/block_device.h"
#include "client/point/point_device.h"
#include "client/restoring/fill_plan.h"

namespace ark {

// Copies the parent's data into the blocks of `own` that are absent, for as long as the plan has
// parts to hand out. It goes on past damage in the parent, which it notes in the plan, so that as
// little as possible depends on that store; any other failure ends it at once. Only the plan's
// Outcome() says whether the volume is filled.
//
// It never changes what the volume reads as, so it needs no writer's rights, and any number may run
// beside a guest. It may be cancelled or fail anywhere: the next plan's run skips what is present.
Task<Status> FillFromParent(Loop& loop, BlockDevice& own, PointDevice& parent, FillPlan& plan);

}  // namespace ark
