// history-load ADDRESS WRITES: gives the store at ADDRESS the history of a 1 GiB volume named
// "loaded" that took that many random 512-byte writes, as an agent would but at the store's own
// pace. Write N is dated N milliseconds after the volume's creation, and its sector starts with N.
// Prints the time of creation, and for some writes their number and offset.

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <random>

#include "proto/history/batch.h"
#include "proto/history/store_client.h"

namespace ark {
namespace {

constexpr std::uint64_t kSamples = 20;
// The rest of a sector is zeros: the index is what is being measured, and not the disk.
constexpr std::size_t kRandomWords = 7;

Status Load(const std::string& address, std::uint64_t writes) {
  const auto created = std::chrono::floor<std::chrono::seconds>(
      SystemClock().WallNow() - std::chrono::milliseconds(writes + 1000));
  const VolumeFacts facts{.cluster = ClusterId(1),
                          .volume = VolumeId(1),
                          .name = "loaded",
                          .size = kGiB,
                          .created = created,
                          .revision = 1};
  fmt::print("{}\n", created.time_since_epoch().count());
  const std::shared_ptr<StoreApi> store = ConnectStore(address);
  ARK_ASSIGN(StreamPosition at, store->Open(facts, 0));
  std::mt19937_64 random(writes);
  BatchBuilder batch;
  batch.Add({RecordKind::kBegin, {WriterEpoch(1), 0}, created, 0, facts.size});
  for (std::uint64_t number = 1; number <= writes; ++number) {
    std::array<std::uint64_t, kSectorBytes / sizeof(number)> sector{number};
    for (std::size_t i = 1; i <= kRandomWords; ++i) sector.at(i) = random();
    const std::uint64_t offset = random() % (facts.size / kSectorBytes) * kSectorBytes;
    const WallTime time = created + std::chrono::milliseconds(number);
    batch.Add({RecordKind::kWrite, {WriterEpoch(1), number}, time, offset}, BytesOf(sector));
    if (number % (writes / kSamples) == 0) fmt::print("{} {}\n", number, offset);
    if (batch.data_bytes() < 2 * kMiB && number < writes) continue;
    const std::string bytes = batch.Finish();
    ARK_ASSIGN(at, store->Append({facts.cluster, facts.volume}, at.serial, {&bytes, 1}));
  }
  return {};
}

}  // namespace
}  // namespace ark

int main(int argc, char** argv) try {
  const std::uint64_t writes = argc == 3 ? std::strtoull(argv[2], nullptr, 10) : 0;
  if (writes < ark::kSamples) {
    std::fputs("usage: history-load ADDRESS WRITES\n", stderr);
    return 2;
  }
  const ark::Status loaded = ark::Load(argv[1], writes);
  if (!loaded) fmt::print(stderr, "error: {}\n", loaded.error().message());
  return loaded ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
