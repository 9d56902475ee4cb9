// What a store reads: batches, its own files, and requests from agents and readers.

#include <google/protobuf/stubs/logging.h>

#include "ark-store/point_server.h"
#include "ark-store/store.h"
#include "proto/history/batch.h"
#include "proto/history/messages.h"
#include "tests/fuzz/frames.h"
#include "tests/sim/fake_clock.h"
#include "tests/sim/memory_folder.h"

// In place of the library's: it fails, so records and indexes are stored plain and can be mutated.
extern "C" std::size_t ZSTD_compressCCtx(void*, void*, std::size_t, const void*, std::size_t, int) {
  return SIZE_MAX;
}

namespace ark::fuzz {
namespace {

constexpr HistoryKey kKey{ClusterId(7), VolumeId(1)};
constexpr std::uint64_t kSize = 16 * kKiB;

// The first byte of each part of a session, which says what the rest is.
enum class Step : std::uint8_t { kRecords, kFacts, kKeep, kQuery, kDiff, kFetch, kWait, kCount };

struct PackedRecord {
  std::uint64_t kind;
  Stamp stamp;
  std::int64_t time;
  std::uint64_t offset;
  std::uint64_t length;
};

std::string BuildBatch(Bytes rest) {
  BatchBuilder builder;
  while (!rest.empty()) {
    const auto packed = Take<PackedRecord>(rest);
    const auto kind = static_cast<RecordKind>(packed.kind);
    const bool has_data = kind == RecordKind::kWrite || kind == RecordKind::kCopy;
    const std::string data(has_data                   ? packed.length % kSize
                           : kind == RecordKind::kGap ? 3
                                                      : 0,
                           'x');
    builder.Add({kind, packed.stamp, WallTimeOf(packed.time), packed.offset, packed.length},
                AsBytes(data));
  }
  return builder.Finish();
}

template <typename Message>
Message Parsed(Bytes bytes) {
  Message message;
  (void)message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
  return message;
}

struct Site {
  Site() { Load(); }

  void Load() {
    store.reset();
    store = std::move(Store::Load({.folder = folder, .clock = &clock, .segment_bytes = 1}).value());
  }
  void Wait(Duration time) {
    clock.Advance(time);
    store->Tick();
    for (int steps = 0; steps < 20 && store->MergeStep();) ++steps;
  }
  void Do(Bytes rest) {
    const auto step = static_cast<Step>(Take<std::uint8_t>(rest) % static_cast<int>(Step::kCount));
    if (step == Step::kRecords) {
      const std::string batch = BuildBatch(rest);
      if (const auto at = store->Open(facts, 0)) (void)store->Append(kKey, at->serial, {&batch, 1});
    }
    if (step == Step::kFacts) (void)store->Open(FromMessage(Parsed<spb::Facts>(rest)), 0);
    if (step == Step::kKeep) (void)store->Keep(Parsed<spb::KeepRequest>(rest));
    if (step == Step::kQuery) (void)store->Query(Parsed<spb::QueryRequest>(rest));
    if (step == Step::kDiff) (void)store->Diff(Parsed<spb::DiffRequest>(rest));
    if (step == Step::kFetch) (void)store->Fetch(Parsed<spb::FetchRequest>(rest));
    if (step == Step::kWait) Wait(Take<std::uint8_t>(rest) * 1s);
  }
  // Reads the points that the store offers, and says whether it could.
  bool ReadPoints() {
    spb::QueryRequest request;
    request.set_at(NanosOf(facts.created + 2s));
    request.set_with_activity(true);
    const spb::QueryReply reply = store->Query(request).value();
    bool whole = reply.unreadable().empty();
    for (const spb::History& history : reply.histories()) {
      std::vector<spb::Stamp> stamps{history.newest().stamp()};
      for (const spb::Pin& pin : history.pins()) stamps.push_back(pin.stamp());
      for (const spb::Point& point : history.readings()) stamps.push_back(point.stamp());
      for (const spb::Stamp& stamp : stamps) {
        const auto point =
            store->OpenPoint(KeyOf(history.facts(), history.lane()), FromMessage(stamp));
        if (point) whole = (*point)->Read({0, kSize}) && (*point)->Extents({0, kGiB}) && whole;
      }
    }
    return whole;
  }

  FakeClock clock;
  std::shared_ptr<MemoryFolder> folder = std::make_shared<MemoryFolder>();
  VolumeFacts facts{.cluster = kKey.cluster,
                    .volume = kKey.volume,
                    .name = "disk",
                    .size = kSize,
                    .created = clock.WallNow(),
                    .revision = 1,
                    .policy = "continuous=4s,2s=2"};
  std::unique_ptr<Store> store;
};

std::string Packed(RecordKind kind, std::uint64_t sequence, std::uint64_t offset,
                   std::uint64_t length) {
  return Pack(
      PackedRecord{static_cast<std::uint64_t>(kind),
                   {WriterEpoch(1), sequence},
                   NanosOf(FakeClock().WallNow()) + Duration(1s).count() * std::int64_t(sequence),
                   offset,
                   length});
}

// It passes through every kind of record and request, and ends with merged layers.
Seed ValidSession() {
  using enum RecordKind;
  const auto call = [](Step step, auto request) {
    *request.mutable_key() = ToMessage(kKey);
    return Pack(step) + request.SerializeAsString();
  };
  spb::KeepRequest snapshot;
  snapshot.mutable_add_snapshot()->set_snapshot("s");
  snapshot.mutable_add_snapshot()->set_time(NanosOf(FakeClock().WallNow() + 1s));
  Assign(snapshot.mutable_add_snapshot()->mutable_stamp(), {WriterEpoch(1), 1});
  spb::KeepRequest hold;
  hold.mutable_add_hold()->set_tag("h");
  spb::KeepRequest release;
  release.set_release_hold("h");
  spb::DiffRequest diff;
  Assign(diff.mutable_newer(), {WriterEpoch(1), 2});
  spb::FetchRequest fetch;
  fetch.mutable_range()->set_length(512);
  Assign(fetch.mutable_stamp(), {WriterEpoch(1), 2});
  spb::QueryRequest query;
  *query.add_facts() = ToMessage(Site().facts);
  query.set_name("disk");
  const std::string records = Pack(Step::kRecords);
  const std::string wait = Pack(Step::kWait, std::uint8_t{5});
  const auto stepped_from = static_cast<std::uint64_t>(NanosOf(FakeClock().WallNow() + 9s));
  return {records + Packed(kBegin, 0, 0, kSize) + Packed(kWrite, 1, 512, 512) +
              Packed(kZero, 2, 0, 4096) + Packed(kResize, 3, 0, 8192) + Packed(kSkip, 4, 0, 1),
          call(Step::kKeep, snapshot),
          call(Step::kKeep, hold),
          call(Step::kDiff, diff),
          call(Step::kFetch, fetch),
          wait,
          records + Packed(kGap, 6, 0, kSize) + Packed(kCopy, 6, 0, 512) +
              Packed(kCopyZero, 6, 512, 512) + Packed(kValid, 6, 1, 1) +
              Packed(kClockStep, 6, stepped_from, 0) + Packed(kTick, 6, 1, 1),
          call(Step::kKeep, release),
          Pack(Step::kFacts) + query.facts(0).SerializeAsString(),
          Pack(Step::kQuery) + query.SerializeAsString(),
          wait,
          wait,
          records + Packed(kZero, 7, 0, 512) + Packed(kMark, 7, 1, 1) + Packed(kSeal, 7, 0, 0),
          wait};
}

// Whatever a store agreed to, it can read back, after a restart too.
void Session(Parts parts) {
  Site site;
  for (const Buffer& part : parts) site.Do(part.bytes());
  ARK_CHECK(site.ReadPoints());
  site.Load();
  ARK_CHECK(site.ReadPoints());
  ARK_CHECK(site.store->Verify({}).value().lost() == 0);
}

std::vector<Seed> SessionSeeds() { return {ValidSession()}; }

// Each part is a file's name, a line end, and its contents.
void Files(Parts parts) {
  Site site;
  for (const Buffer& part : parts) {
    const std::string_view text = AsText(part.bytes());
    const std::string name(text.substr(0, text.find('\n')));
    ARK_CHECK(site.folder->Create(name)
                  .value()
                  ->Write(0, part.bytes().subspan(std::min(name.size() + 1, text.size())))
                  .has_value());
  }
  site.Load();
  site.ReadPoints();
  (void)site.store->Health();
  site.Wait(1s);
  site.Wait(9s);
  (void)site.store->Verify({});
  site.Do(AsBytes(Pack(Step::kRecords) + Packed(RecordKind::kZero, 5, 0, 512)));
  site.ReadPoints();
}

std::vector<Seed> FileSeeds() {
  Site site;
  std::vector<Seed> seeds;
  for (const std::string& part : ValidSession()) {
    site.Do(AsBytes(part));
    if (!part.starts_with(Pack(Step::kWait))) continue;
    Seed& seed = seeds.emplace_back();
    const auto names = site.folder->List().value();
    for (const std::string& name : names) {
      // The second copy of a manifest would hide damage to the first.
      if (!name.ends_with("-b")) seed.push_back(name + "\n" + site.folder->Contents(name));
    }
  }
  ARK_CHECK(site.store->Open(site.facts, 0).value().sealed);
  return seeds;
}

void OneBatch(Parts parts) {
  const Bytes bytes = parts[0].bytes();
  const Result<Batch> batch = ParseBatch(bytes);
  if (!batch || !CheckPayload(*batch, bytes)) return;
  for (std::size_t i = 0; i < batch->records.size(); ++i) {
    const Result<std::string> data = RecordData(*batch, bytes, i);
    if (data) ARK_CHECK(data->size() == batch->records[i].data_bytes);
  }
}

std::vector<Seed> BatchSeeds() { return {{BuildBatch(AsBytes(ValidSession()[0]).subspan(1))}}; }

void Reads(Parts parts) {
  static const Seed session = ValidSession();
  Site site;
  site.Do(AsBytes(session[0]));
  Loop loop(site.clock);
  ScriptedNetwork network;
  PointServer server(loop, *site.store);
  ARK_CHECK(server.Listen(network, "127.0.0.1:1").has_value());
  ScriptedPeer peer;
  network.accept(peer.Open());
  for (const Buffer& part : parts) SendPart(peer, part);
  site.clock.BlockOn(loop, loop.Sleep(5ms));
  peer.Close();
  loop.RunReady();
}

std::vector<Seed> ReadSeeds() {
  return {{FramePart({.op = Op::kHello}, Pack(Hello{})),
           FramePart({.op = Op::kOpenPoint},
                     Pack(OpenPointRequest{kKey.cluster, kKey.volume, {WriterEpoch(1), 1}})),
           FramePart({.op = Op::kRead, .length = 8192}),
           FramePart({.op = Op::kPointExtents}, Pack(ByteRange{0, kGiB})),
           FramePart({.op = Op::kClosePoint})}};
}

}  // namespace

std::vector<Target> Targets() {
  google::protobuf::SetLogHandler(nullptr);
  return {{Session, SessionSeeds}, {Files, FileSeeds}, {OneBatch, BatchSeeds}, {Reads, ReadSeeds}};
}

}  // namespace ark::fuzz
