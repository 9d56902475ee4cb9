#include "proto/history/roster.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "proto/history/survey.h"

namespace ark {
namespace {

WallTime EndOf(const VolumeFacts& disk) {
  return disk.removed == WallTime{} ? WallTime::max() : disk.removed;
}

// A revert replaces a volume but not the disk, whose group is that of its last volume.
std::vector<VolumeFacts> JoinReverts(const std::vector<VolumeFacts>& volumes) {
  std::vector<VolumeFacts> disks;
  std::map<std::string, std::size_t> last;
  for (const VolumeFacts& volume : volumes) {
    if (volume.staged) continue;
    const auto known = last.find(volume.name);
    VolumeFacts* old = known == last.end() ? nullptr : &disks[known->second];
    if (old != nullptr && old->cluster == volume.cluster &&
        old->removed + Duration(1) == volume.created) {
      const WallTime created = old->created;
      *old = volume;
      old->created = created;
    } else {
      last[volume.name] = disks.size();
      disks.push_back(volume);
    }
  }
  return disks;
}

}  // namespace

Roster RosterOf(const std::string& group, const std::vector<VolumeFacts>& volumes) {
  const std::vector<VolumeFacts> disks = JoinReverts(volumes);
  std::map<std::string, const VolumeFacts*> holders;
  std::vector<const VolumeFacts*> members;
  for (const VolumeFacts& disk : disks) {
    holders[disk.name] = &disk;
    if (disk.group == group) members.push_back(&disk);
  }
  if (members.empty()) return {};
  const ClusterId cluster = members.back()->cluster;
  WallTime end = WallTime::min();
  for (const VolumeFacts* disk : members) {
    if (disk->cluster == cluster) end = std::max(end, EndOf(*disk));
  }
  if (const auto namesake = holders.find(group); namesake != holders.end()) {
    const VolumeFacts* volume = namesake->second;
    if (volume->cluster == cluster ? EndOf(*volume) >= end : volume > members.back()) return {};
  }

  std::set<std::string> names;
  for (const VolumeFacts* disk : members) {
    if (disk->cluster == cluster && (end != WallTime::max() || EndOf(*disk) == end)) {
      names.insert(disk->name);
    }
  }
  Roster roster{.disks = {names.begin(), names.end()}};
  for (const VolumeFacts* disk : members) {
    if (!names.contains(disk->name)) {
      if (disk->removed != WallTime{}) roster.former.push_back(*disk);
    } else if (holders[disk->name]->group != group) {
      roster.reused = disk->name;
    }
  }
  return roster;
}

Status CheckNotReused(const std::string& group, const Roster& roster) {
  if (roster.reused.empty()) return {};
  return Error(ErrorCode::kInvalid,
               fmt::format("the group '{}' no longer exists, and '{}' has since named a volume "
                           "outside it; for its past, name each of {} with the same time",
                           group, roster.reused, fmt::join(roster.disks, ", ")));
}

std::vector<VolumeFacts> FactsIn(const Survey& survey) {
  std::vector<VolumeFacts> volumes;
  volumes.reserve(survey.volumes.size());
  for (const SurveyedVolume& volume : survey.volumes) volumes.push_back(FromMessage(volume.facts));
  return volumes;
}

Result<std::vector<VolumeFacts>> StoredVolumes(
    const std::vector<std::shared_ptr<StoreApi>>& stores) {
  ARK_ASSIGN(const Survey survey, TakeSurvey(stores, true, {}));
  return FactsIn(survey);
}

}  // namespace ark
