#pragma once

// One record of a domain's ledger; see docs/formats/domain-ledger.md.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "base/result.h"

namespace ark::virt {

using Fields = std::map<std::string, std::string>;

struct Record {
  enum class Kind : std::uint8_t { kState = 1, kSnapshot = 2 };
  static constexpr std::size_t kAlignment = 4096;

  static Result<Record> Pack(Kind kind, WallTime time, const Fields& fields);
  // The length of the record that starts with this block; zero if none does.
  static Result<std::size_t> Measure(std::string_view first_block);
  // Nothing if the record was torn by a crash.
  static std::optional<Record> Check(std::string bytes);

  Result<Fields> Unpack() const;

  Kind kind;
  WallTime time;
  std::string bytes;  // As stored: compressed, and padded to whole blocks.
};

}  // namespace ark::virt
