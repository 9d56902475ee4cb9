#pragma once

#include "ark-store/volume_history.h"

namespace ark {

// Does the next thing that the history's retention asks for, and returns false if there is none. A
// step writes at most one part of a layer, publishes it, and then frees the inputs that it made
// redundant; so a crash between any two steps loses nothing, and merging needs little spare room.
// Requires the history's upkeep mutex.
Result<bool> RetentionStep(VolumeHistory& history, const GiveWay& give_way);

}  // namespace ark
