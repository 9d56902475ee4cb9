#include "client/rados/placement.h"

#include <fmt/core.h>

#include <array>
#include <bit>

#include "base/codec.h"

namespace ark::ceph {
namespace {

using Words = std::array<std::uint32_t, 3>;

void Mix(Words& words) {
  constexpr std::array<int, 9> kShifts{13, 8, 13, 12, 16, 5, 3, 10, 15};
  for (std::size_t step = 0; step < kShifts.size(); ++step) {
    const std::uint32_t last = words[(step + 2) % 3];
    std::uint32_t& word = words[step % 3];
    word -= words[(step + 1) % 3] + last;
    word ^= step % 3 == 1 ? last << kShifts[step] : last >> kShifts[step];
  }
}

// Bob Jenkins's lookup2, by which Ceph places objects. librados has it only in its C++ interface.
std::uint32_t HashName(std::string text) {
  const auto length = static_cast<std::uint32_t>(text.size());
  text.resize((length / sizeof(Words) + 1) * sizeof(Words));
  Words state{0x9e3779b9, 0x9e3779b9, 0};
  for (Decoder in(AsBytes(text)); in.remaining() > 0;) {
    auto words = in.Get<Words>();
    if (in.remaining() == 0) words[2] = (words[2] << 8) + length;
    for (std::size_t i = 0; i < state.size(); ++i) state[i] += words[i];
    Mix(state);
  }
  return state[2];
}

}  // namespace

// The low bits of the hash pick the group.
std::vector<std::string> NamesInEveryGroup(std::string_view space, std::uint32_t groups) {
  std::vector<std::string> names(std::bit_ceil(groups));
  for (std::size_t found = 0, number = 0; found < names.size(); ++number) {
    std::string name = fmt::format("probe.{}", number);
    std::string& slot = names[HashName(fmt::format("{}\037{}", space, name)) % names.size()];
    if (!slot.empty()) continue;
    slot = std::move(name);
    ++found;
  }
  return names;
}

}  // namespace ark::ceph
