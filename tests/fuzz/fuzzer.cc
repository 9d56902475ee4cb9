#include "tests/fuzz/fuzzer.h"

#include <sys/stat.h>

#include <fstream>
#include <random>

#include "base/copy.h"
#include "base/crc32c.h"

// These two take the place of the real ones when the program is linked.
std::uint32_t ark::Crc32c(Bytes bytes, std::uint32_t /*so_far*/) {
  // The real one is written in assembly, where a range that runs too far would go unnoticed.
  if (!bytes.empty()) (void)*static_cast<const volatile std::byte*>(&bytes.back());
  return 0;
}
extern "C" std::uint64_t crc64_ecma_refl(std::uint64_t, const unsigned char*, std::uint64_t) {
  return 0;
}

namespace {

constexpr std::string_view kSeparator = "\xf1~\xf2\n";
constexpr std::size_t kPartsMax = 128;

void WriteSeeds(const std::string& folder) {
  char number = 0;
  for (const ark::fuzz::Target& target : ark::fuzz::Targets()) {
    int serial = 0;
    for (const ark::fuzz::Seed& seed : target.seeds()) {
      std::ofstream file(folder + "/seed-" + std::to_string(number) + "-" +
                         std::to_string(serial++));
      file << number;
      for (const std::string& part : seed) file << (&part == seed.data() ? "" : kSeparator) << part;
    }
    ++number;
  }
}

}  // namespace

// The seeds go into the first folder on the command line.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  for (const char* word : std::span(*argv, static_cast<std::size_t>(*argc))) {
    struct stat status{};
    if (stat(word, &status) != 0 || !S_ISDIR(status.st_mode)) continue;
    WriteSeeds(word);
    break;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const std::vector<ark::fuzz::Target> targets = ark::fuzz::Targets();
  if (size == 0) return 0;
  std::vector<ark::Buffer> parts;
  for (std::string_view rest(data + 1, size - 1); parts.size() < kPartsMax;) {
    const std::size_t end = rest.find(kSeparator);
    parts.push_back(ark::Buffer::CopyOf(ark::AsBytes(rest.substr(0, end))));
    if (end == std::string_view::npos) break;
    rest.remove_prefix(end + kSeparator.size());
  }
  targets[static_cast<unsigned char>(data[0]) % targets.size()].run(parts);
  return 0;
}

extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t size_max);

// libFuzzer's own mutations rarely come upon the numbers at which arithmetic overflows.
extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t size_max,
                                               unsigned seed) {
  std::minstd_rand random(seed);
  const std::size_t bytes = random() % 4 == 0 ? 4 : 8;
  if (size <= bytes || random() % 4 != 0) return LLVMFuzzerMutate(data, size, size_max);
  const std::uint64_t sign = std::uint64_t{1} << (8 * bytes - 1);
  const std::uint64_t step = random() % 2 == 0 ? 1 : 512;
  const std::uint64_t value = (random() % 2 == 0 ? sign : 0) + step * (random() % 3) - step;
  const std::size_t at = 1 + random() % (size - bytes);
  ark::CopyBytes(ark::BytesOf(value).first(bytes), reinterpret_cast<std::byte*>(data + at));
  return size;
}
