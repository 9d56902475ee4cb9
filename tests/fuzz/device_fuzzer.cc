// What a chunk server finds on a device: the label, the superblocks and the log.

#include "base/copy.h"
#include "chunk-server/daemon/label.h"
#include "tests/fuzz/fuzzer.h"
#include "tests/unit/engine/rig.h"

namespace ark::fuzz {
namespace {

Buffer PaddedBlock(Bytes start) {
  Buffer block = Buffer::Zeroed(kBlockBytes);
  CopyBytes(start.first(std::min(start.size(), kBlockBytes)), block.data());
  return block;
}

std::string Unpadded(const Buffer& block) {
  const std::string_view bytes = AsText(block.bytes());
  return std::string(bytes.substr(0, bytes.find_last_not_of('\0') + 1));
}

// Each part is a block's number and the start of the block. A device that opens must serve.
void Device(Parts parts) {
  Rig rig;
  rig.Crash();
  for (const std::uint64_t offset : rig.medium.WrittenOffsets()) {
    rig.medium.Poke(offset, PaddedBlock({}));
  }
  for (const Buffer& part : parts) {
    Bytes rest = part.bytes();
    const std::uint64_t block = Take<std::uint16_t>(rest) % rig.geometry.disk_blocks;
    rig.medium.Poke(block * kBlockBytes, PaddedBlock(rest));
  }
  if (!rig.Open()) return;
  for (const ShardInfo& shard : rig.engine->ListByKey({}, 4)) {
    ARK_CHECK(rig.Await(rig.engine->Read(shard.key, 0, 128)).has_value());
  }
  const Status written = rig.Await(rig.engine->Apply(WriteOf(KeyOf(1), 62, 3, 9)));
  ARK_CHECK(written || written.Is(ErrorCode::kNoSpace));
  if (parts.size() % 2 == 0) ARK_CHECK(rig.Await(rig.engine->RewriteMetadata()).has_value());
  rig.CutPower();
  // What a forged checkpoint claims to have saved may be missing, and a forged block may lie in
  // wait beyond the end of the log, so the contents cannot be compared.
  if (rig.Open()) ARK_CHECK(rig.engine->used_bytes() <= rig.engine->capacity_bytes());
}

Seed ImageOf(const Rig& rig) {
  Seed seed;
  for (const std::uint64_t offset : rig.medium.WrittenOffsets()) {
    if (offset >= rig.geometry.DataOffset(0) &&
        offset != rig.geometry.SuperblockOffset(engine::Copy::kMirror)) {
      continue;
    }
    seed.push_back(Pack(static_cast<std::uint16_t>(offset / kBlockBytes)) +
                   Unpadded(rig.medium.Peek(offset)));
  }
  return seed;
}

std::vector<Seed> DeviceSeeds() {
  Rig rig;
  std::vector<Seed> seeds;
  const auto then = [&](Task<Status> step) {
    ARK_CHECK(rig.Await(std::move(step)).has_value());
    seeds.push_back(ImageOf(rig));
  };
  Engine& engine = *rig.engine;
  then(engine.Apply(WriteOf(KeyOf(1), 60, 8, 1)));
  then(engine.Apply({.key = KeyOf(1), .first_block = 66, .block_count = 200}));
  then(engine.Apply(WriteOf(KeyOf(2), 0, 64, 2)));
  then(engine.Apply({.key = KeyOf(2), .block_count = 9, .fill = BlockState::kAbsent}));
  then(engine.RewriteMetadata());
  then(engine.Remove(KeyOf(2)));
  return seeds;
}

void LabelBlock(Parts parts) {
  const Result<Label> label = Label::Decode(PaddedBlock(parts[0].bytes()).bytes());
  if (!label) return;
  ARK_CHECK(Label::Decode(label->Encode().bytes()).value() == *label);
  const ByteRange last = label->Share(label->threads - 1);
  ARK_CHECK(last.end() >= last.offset && label->UuidText().size() == 36);
  if (const auto geometry = engine::Geometry::For(last.length)) {
    ARK_CHECK(geometry->capacity_bytes < last.length);
  }
}

std::vector<Seed> LabelSeeds() {
  return {{Unpadded(Label{.share_bytes = kGiB, .threads = 2, .formatted = 1}.Encode())}};
}

}  // namespace

std::vector<Target> Targets() { return {{Device, DeviceSeeds}, {LabelBlock, LabelSeeds}}; }

}  // namespace ark::fuzz
