#pragma once

// A restored volume's history starts with hard links to the tables of the point that it came from.
// Nothing is stored twice, and neither history depends on the other from then on.

#include "ark-store/volume_history.h"

namespace ark {

// Makes `child`, which must be new and not yet shared, start as the point that its facts name.
// kNotFound if `parent` has no such pin. After a failure or a crash `child` is still empty, and the
// agent copies the volume into it instead.
Status Inherit(VolumeHistory& child, VolumeHistory& parent);

}  // namespace ark
