#include "proto/history/messages.h"

#include <algorithm>

namespace ark {

HistoryKey FromMessage(const spb::Key& key) {
  return {ClusterId(key.cluster()), VolumeId(key.volume()), key.lane()};
}

spb::Key ToMessage(const HistoryKey& key) {
  spb::Key message;
  message.set_cluster(key.cluster.value);
  message.set_volume(key.volume.value);
  message.set_lane(key.lane);
  return message;
}

VolumeFacts FromMessage(const spb::Facts& facts) {
  return {.cluster = ClusterId(facts.cluster()),
          .volume = VolumeId(facts.volume()),
          .name = facts.name(),
          .size = facts.size(),
          .created = WallTimeOf(facts.created()),
          .writer_epoch = WriterEpoch(facts.writer_epoch()),
          .as_of = WallTimeOf(facts.as_of()),
          .revision = facts.revision(),
          .policy = facts.policy(),
          .created_size = facts.created_size(),
          .lanes = facts.lanes(),
          .removed = WallTimeOf(facts.removed()),
          .staged = facts.staged(),
          .restored = facts.restored(),
          .parent_pin = facts.parent_pin(),
          .first_epoch = WriterEpoch(facts.first_epoch()),
          .group = facts.group()};
}

spb::Facts ToMessage(const VolumeFacts& facts) {
  spb::Facts message;
  message.set_cluster(facts.cluster.value);
  message.set_volume(facts.volume.value);
  message.set_name(facts.name);
  message.set_size(facts.size);
  message.set_created(NanosOf(facts.created));
  message.set_writer_epoch(facts.writer_epoch.value);
  message.set_as_of(NanosOf(facts.as_of));
  message.set_revision(facts.revision);
  message.set_policy(facts.policy);
  message.set_created_size(facts.created_size);
  message.set_lanes(facts.lanes);
  message.set_removed(NanosOf(facts.removed));
  message.set_staged(facts.staged);
  message.set_restored(facts.restored);
  message.set_parent_pin(facts.parent_pin);
  message.set_first_epoch(facts.first_epoch.value);
  message.set_group(facts.group);
  return message;
}

StreamPosition FromMessage(const spb::Position& position) {
  return {.serial = position.serial(),
          .head = FromMessage(position.head()),
          .complete = FromMessage(position.complete()),
          .in_gap = position.in_gap(),
          .sealed = position.sealed(),
          .size = position.size(),
          .time = WallTimeOf(position.time()),
          .resume = position.resume()};
}

spb::Position ToMessage(const StreamPosition& position) {
  spb::Position message;
  message.set_serial(position.serial);
  Assign(message.mutable_head(), position.head);
  Assign(message.mutable_complete(), position.complete);
  message.set_in_gap(position.in_gap);
  message.set_sealed(position.sealed);
  message.set_size(position.size);
  message.set_time(NanosOf(position.time));
  message.set_resume(position.resume);
  return message;
}

HistoryKey KeyOf(const spb::Facts& facts, std::uint32_t lane) {
  return {ClusterId(facts.cluster()), VolumeId(facts.volume()), lane};
}

bool Covers(const spb::Run& run, Stamp stamp) {
  return FromMessage(run.first()) <= stamp && stamp <= FromMessage(run.last());
}

bool Holds(const spb::History& history, Stamp stamp) {
  return std::ranges::any_of(history.runs(), [&](const auto& run) { return Covers(run, stamp); }) ||
         std::ranges::any_of(history.pins(),
                             [&](const auto& pin) { return FromMessage(pin.stamp()) == stamp; });
}

}  // namespace ark
