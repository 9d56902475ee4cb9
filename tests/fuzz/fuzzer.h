#pragma once

// What the fuzzers share. An input is a list of parts with a separator between them, so that a
// mutation may change the length of one without disturbing the rest.
//
// Every checksum is zero in these programs, so a mutated structure is believed. A mutated checksum
// still fails.

#include <span>
#include <string>
#include <vector>

#include "base/codec.h"
#include "base/result.h"

namespace ark::fuzz {

// Each part has an allocation of its own, so that reading past it is caught.
using Parts = std::span<const Buffer>;
using Seed = std::vector<std::string>;

struct Target {
  void (*run)(Parts parts);
  // Valid inputs, made by the production code.
  std::vector<Seed> (*seeds)();
};
// Each program defines this. An input's first byte chooses among them.
std::vector<Target> Targets();

template <typename... T>
std::string Pack(const T&... values) {
  return (std::string(AsText(BytesOf(values))) + ...);
}

// The T at the start of `rest`, with zeros for whatever is missing.
template <typename T>
T Take(Bytes& rest) {
  std::string bytes(AsText(rest.first(std::min(rest.size(), sizeof(T)))));
  rest = rest.subspan(bytes.size());
  bytes.resize(sizeof(T));
  return LoadAs<T>(AsBytes(bytes));
}

}  // namespace ark::fuzz
