#include "chunk-server/engine/journal.h"

#include <algorithm>

namespace ark::engine {
namespace {

// Bounds how long a small write waits behind large ones, and what recovery has to verify.
constexpr std::uint64_t kBatchDataBytesMax = 8 * kMiB;
// More than one change can add to the log, with its share of a checkpoint.
constexpr std::uint64_t kMarginBlocks = 8;
// The log that replay may cover beyond the checkpoints themselves.
constexpr std::uint64_t kQuietBlocksMax = 2048;
// Image bytes for each byte of changes: a checkpoint is at most one and a half times its image.
constexpr std::int64_t kImagePace = 2;

}  // namespace

Journal::Journal(const Geometry& geometry, const Superblock& superblock,
                 const CheckpointState& checkpoint, const ShardIndex& index, Committer& committer,
                 EngineCounts& counts)
    : geometry_(geometry),
      index_(index),
      committer_(committer),
      counts_(counts),
      header_{.salt = superblock.salt,
              .position = superblock.durable_end,
              .generation = superblock.generation,
              .checkpoint = checkpoint} {}

Position Journal::Append(const Record& record, const Buffer& data) {
  // The block is closed with its padding unused: an image would show this change too early.
  if (record.EncodedBytes() > room()) CloseBlock();
  const Position holder = position();
  Put(record);
  PutData(record, data);

  const std::uint64_t patience = index_.image_bytes() / kBlockBytes +
                                 std::min(geometry_.image_blocks_max / 2, kQuietBlocksMax);
  if (!checkpointing() && position() - header_.checkpoint.complete_start > patience) {
    BeginCheckpoint();
  }
  if (checkpointing()) {
    image_bytes_owed_ += kImagePace * static_cast<std::int64_t>(record.EncodedBytes());
  }
  while (checkpointing() && image_bytes_owed_ >= static_cast<std::int64_t>(room())) {
    FillWithImage();
    CloseBlock();
  }
  if (committer_.has_open_batch() && committer_.OpenBatch().data_bytes >= kBatchDataBytesMax) {
    CloseBatch();
  }
  KeepRoom();
  return holder;
}

void Journal::KeepRoom() {
  const CheckpointState& state = header_.checkpoint;
  const std::uint64_t image = geometry_.image_blocks_max;
  const std::uint64_t span_max = geometry_.ring_blocks - image - kMarginBlocks;
  // The checkpoint under way must also leave room for the one after it.
  while (position() - state.complete_start >= span_max ||
         (checkpointing() && position() - state.pass_start >= span_max - image)) {
    ++counts_.forced_checkpoints;
    if (!checkpointing()) BeginCheckpoint();
    while (checkpointing()) {
      FillWithImage();
      CloseBlock();
    }
  }
}

void Journal::AdvanceCheckpoint() {
  constexpr int kStepBlocks = 4;
  if (!checkpointing()) BeginCheckpoint();
  for (int block = 0; block < kStepBlocks && checkpointing(); ++block) {
    FillWithImage();
    CloseBlock();
    KeepRoom();
  }
}

void Journal::CloseBatch() {
  if (!block_.empty()) {
    if (checkpointing()) FillWithImage();
    CloseBlock();
  }
  if (committer_.has_open_batch()) committer_.OpenBatch().closed = true;
}

void Journal::OpenBlock() {
  if (!block_.empty()) return;
  block_ = Buffer::Allocate(kBlockBytes);
  header_.batch_start = committer_.OpenBatch().start;
}

void Journal::Put(const Record& record) {
  OpenBlock();
  record.EncodeTo(block_.data() + sizeof(LogHeader) + header_.record_bytes);
  header_.record_bytes += static_cast<std::uint32_t>(record.EncodedBytes());
}

void Journal::PutData(const Record& record, const Buffer& data) {
  if (data.empty()) return;
  header_.data_crc64 = DataCrc64(data.bytes(), header_.data_crc64);
  Location first = 0;
  std::size_t count = 0;
  std::size_t done = 0;
  const auto add_run = [&] {
    committer_.AddData(first, data.Slice(done * kBlockBytes, count * kBlockBytes));
    done += std::exchange(count, 0);
  };
  for (const PageView& page : record.pages) {
    for (const Entry& entry : page.entries()) {
      if (count != 0 && entry.location != first + count) add_run();
      if (count++ == 0) first = entry.location;
    }
  }
  add_run();
}

void Journal::CloseBlock() {
  header_.Seal(block_.bytes());
  Batch& batch = committer_.OpenBatch();
  batch.log.push_back(std::exchange(block_, {}));
  batch.checkpoint_start = header_.checkpoint.complete_start;
  // What follows a checkpoint may need the room that it makes.
  batch.closed = std::exchange(checkpoint_ends_here_, false) ||
                 batch.log.size() >= geometry_.batch_log_blocks_max;
  ++header_.position;
  header_.record_bytes = 0;
  header_.data_crc64 = 0;
}

void Journal::BeginCheckpoint() {
  header_.checkpoint.pass_start = position();
  image_bytes_owed_ = 0;
}

// The caller closes the block next.
void Journal::FillWithImage() {
  OpenBlock();
  CheckpointState& state = header_.checkpoint;
  // Getting ahead earns nothing, so that the debt stays a measure of the open block.
  image_bytes_owed_ =
      std::max<std::int64_t>(0, image_bytes_owed_ - static_cast<std::int64_t>(room()));
  while (const Shard* shard = index_.From(state.next_key)) {
    const ShardKey key = shard->info.key;
    if (key != state.next_key) state.next_page = 0;
    state.next_key = key;
    if (!PutImageOf(*shard)) return;
    state.next_key = {key.volume, key.index + 1};
    state.next_page = 0;
    if (state.next_key.index == 0) state.next_key.volume = key.volume.Next();
    if (state.next_key < key) break;
  }
  state = {.complete_start = state.pass_start};
  checkpoint_ends_here_ = true;
  ++counts_.checkpoints;
}

// As much of it as fits, from the next page on. True if that was the rest.
bool Journal::PutImageOf(const Shard& shard) {
  const ShardInfo& info = shard.info;
  image_.header = {
      .key = info.key, .version = info.version, .stamp = info.stamp, .kind = RecordKind::kImage};
  image_.pages.clear();
  std::span<const Page> rest = shard.PagesFrom(header_.checkpoint.next_page);
  std::size_t bytes = sizeof(RecordHeader);
  if (bytes > room()) return false;
  for (; !rest.empty(); rest = rest.subspan(1)) {
    bytes += EncodedPageBytes(rest[0].data, rest[0].zero);
    if (bytes > room()) break;
    image_.pages.push_back(rest[0].view());
  }
  if (rest.empty() || !image_.pages.empty()) Put(image_);
  if (!rest.empty()) header_.checkpoint.next_page = rest[0].number;
  return rest.empty();
}

}  // namespace ark::engine
