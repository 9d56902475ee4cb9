#include "tests/unit/store/rig.h"

#include "base/codec.h"
#include "base/text/times.h"

namespace ark {

Rig::Rig(std::size_t store_count, const std::string& policy, std::uint64_t seed)
    : random(seed),
      stores(store_count),
      facts{.cluster = ClusterId(7),
            .volume = VolumeId(1),
            .name = "disk",
            .size = kSize,
            .created = clock.WallNow(),
            .revision = 1,
            .policy = policy} {
  past_[facts.created] = disk;
  for (std::size_t i = 0; i < store_count; ++i) Restart(i);
  Begin();
  Send();
}

HistoryClient Rig::client() const {
  std::vector<std::shared_ptr<StoreApi>> running;
  for (const RigStore& one : stores) {
    if (one.store != nullptr) running.push_back(one.store);
  }
  return HistoryClient(running);
}

void Rig::Restart(std::size_t index, bool cut_power) {
  RigStore& one = stores.at(index);
  one.store.reset();
  one.folder->Revive();
  if (cut_power) one.folder->CutPower(random);
  if (cut_power && one.layers != nullptr) one.layers->CutPower(random);
  auto loaded = Store::Load({.folder = one.folder,
                             .layer_folder = one.layers,
                             .clock = &clock,
                             .quota_bytes = one.quota_bytes,
                             .segment_bytes = 64 * kKiB});
  ARK_CHECK(loaded.has_value());
  one.store = std::move(*loaded);
  one.store->set_data_address(std::to_string(index));
  one.store->set_connector(
      [this](const std::string& name) { return stores.at(std::stoul(name)).store; });
  ++restarts;
}

void Rig::Idle(Duration time) {
  for (; time > 0s; time -= 1s) {
    clock.Advance(1s);
    Note(RecordKind::kTick);
    Send();
    for (std::size_t i = 0; i < stores.size(); ++i) {
      if (stores[i].store == nullptr) continue;
      store(i).Tick();
      for (int steps = 0; store(i).MergeStep(); ++steps) ARK_CHECK(steps < 10000);
      if (folder(i).failing()) Restart(i, random() % 2 == 0);
    }
  }
}

void Rig::Change(RecordKind kind, std::uint64_t offset, std::uint64_t length,
                 const std::string& data) {
  clock.Advance(1ms);
  ++head.sequence;
  batch_.Add({kind, head, clock.WallNow(), offset, length}, AsBytes(data));
  past_[clock.WallNow()] = disk;
}

void Rig::Write(std::uint64_t offset, std::uint64_t length) {
  std::string data(length, static_cast<char>(random() | 1));
  for (std::size_t i = 0; i < length; i += compressible ? 256 : 8) {
    const std::uint64_t word = random();
    data.replace(i, sizeof(word), AsText(BytesOf(word)));
  }
  disk.replace(offset, length, data);
  Change(RecordKind::kWrite, offset, length, data);
}

void Rig::Zero(std::uint64_t offset, std::uint64_t length) {
  disk.replace(offset, length, length, '\0');
  Change(RecordKind::kZero, offset, length, {});
}

void Rig::Resize(std::uint64_t size) {
  disk.resize(size);
  Change(RecordKind::kResize, 0, size, {});
}

void Rig::ChangeAtRandom() {
  const std::uint64_t sectors = disk.size() / kSectorBytes;
  const std::uint64_t first = random() % sectors;
  const std::uint64_t longest =
      std::min<std::uint64_t>(sectors - first, random() % 8 == 0 ? 400 : 12);
  const std::uint64_t length = (1 + random() % longest) * kSectorBytes;
  compressible = random() % 2 == 0;
  const std::uint64_t choice = random() % 20;
  if (choice == 0) {
    Resize((1 + random() % (kSize / kSectorBytes)) * kSectorBytes);
  } else if (choice < 4) {
    Zero(first * kSectorBytes, length);
  } else {
    Write(first * kSectorBytes, length);
  }
}

void Rig::Note(RecordKind kind, std::uint64_t offset) {
  batch_.Add({kind, head, clock.WallNow(), offset});
}

void Rig::Begin() {
  clock.Advance(1ms);
  const WriterEpoch previous = std::exchange(head, {head.epoch.Next(), 0}).epoch;
  batch_.Add({RecordKind::kBegin, head, clock.WallNow(), previous.value, disk.size()});
}

void Rig::Copy(Stamp stamp, std::uint64_t offset, const std::string& bytes) {
  batch_.Add({.kind = RecordKind::kCopy, .stamp = stamp, .offset = offset}, AsBytes(bytes));
}

void Rig::Break(const std::string& reason) {
  batch_ = {};
  batch_.Add({RecordKind::kGap, head, clock.WallNow(), 0, disk.size()}, AsBytes(reason));
}

void Rig::Send() {
  const std::string batch = TakeBatch();
  for (std::size_t i = 0; i < stores.size(); ++i) {
    if (stores[i].store == nullptr) continue;
    const auto before = store(i).Open(facts, 0);
    ASSERT_OK(before);
    const auto appended = store(i).Append(key(), before->serial, {&batch, 1});
    if (!appended.Is(ErrorCode::kIo)) {
      ASSERT_OK(appended);
      continue;
    }
    if (folder(i).failing()) Restart(i, random() % 2 == 0);
    const auto after = store(i).Open(facts, 0);
    ASSERT_OK(after);
    ASSERT_GE(after->serial, before->serial) << "an acknowledged batch was lost";
    if (after->serial == before->serial) {
      ASSERT_OK(store(i).Append(key(), after->serial, {&batch, 1}));
    }
  }
}

Result<PointDescriptor> Rig::Resolve(WallTime time) const {
  return client().Resolve({.volume = facts.name, .kind = PointName::Kind::kTime, .time = time}, {});
}

Result<PointDescriptor> Rig::Resolve(const std::string& snapshot) const {
  const auto kind = snapshot.empty() ? PointName::Kind::kLatest : PointName::Kind::kSnapshot;
  return client().Resolve({.volume = facts.name, .kind = kind, .snapshot = snapshot}, {});
}

Result<std::string> Rig::Read(const Result<PointDescriptor>& point) {
  if (!point) return point.error();
  const PointLane& lane = point->lanes.at(0);
  Result<std::string> outcome;
  for (const std::string& home : lane.homes) {
    ARK_ASSIGN(const auto reader,
               store(std::stoul(home)).OpenPoint({point->cluster, point->volume}, lane.stamp));
    const auto blocks = reader->Read({0, point->size});
    outcome = blocks ? Result<std::string>() : blocks.error();
    if (!blocks) continue;
    ARK_CHECK(blocks->CountDamaged() == 0);
    blocks->ForEach([&](std::size_t index, const BlockInfo& /*info*/, Bytes bytes) {
      outcome->append(AsText(bytes)).resize((index + 1) * kBlockBytes);
    });
    outcome->resize(point->size);
    break;
  }
  return outcome;
}

const std::string& Rig::DiskAt(WallTime time) const {
  return std::prev(past_.upper_bound(time))->second;
}

testing::AssertionResult Rig::Matches(const Result<PointDescriptor>& point,
                                      const std::string& wanted) {
  const auto bytes = Read(point);
  if (!bytes) return IsOk(bytes);
  if (*bytes == wanted) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "the point at " << FormatUnixSeconds(point->time) << " has " << bytes->size()
         << " bytes for " << wanted.size() << ", and differs from byte "
         << std::ranges::mismatch(*bytes, wanted).in1 - bytes->begin();
}

testing::AssertionResult Rig::OffersOnlyRealPoints() {
  const auto timeline = client().GetTimeline(facts.name, {});
  if (!timeline) return IsOk(timeline);
  std::vector<WallTime> times;
  for (const TimelinePoint& point : timeline->points) times.push_back(point.at);
  for (const auto& [from, to] : timeline->ranges) {
    times.insert(times.end(), {from, to});
    // Changes, and the instants just before them, are where a mistake would show.
    const auto first = past_.upper_bound(from);
    const auto count = std::distance(first, past_.upper_bound(to));
    for (int i = 0; i < std::min<std::ptrdiff_t>(count, 3); ++i) {
      const WallTime change =
          std::next(first, static_cast<std::ptrdiff_t>(random() % count))->first;
      times.insert(times.end(), {change, change - Duration(1)});
    }
  }
  for (const WallTime time : times) {
    if (auto matches = Matches(Resolve(time), DiskAt(time)); !matches) return matches;
  }
  return testing::AssertionSuccess();
}

}  // namespace ark
