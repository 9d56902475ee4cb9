#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/buffer.h"

namespace ark {

inline Bytes AsBytes(std::string_view text) { return std::as_bytes(std::span(text)); }
inline std::string_view AsText(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Packs numbers, padding-free structs and length-prefixed strings, little-endian and unaligned.
class Encoder {
 public:
  template <typename... T>
  void Put(const T&... values) {
    (PutBytes(BytesOf(values)), ...);
  }
  void PutBytes(Bytes bytes) { out_.append(AsText(bytes)); }
  void PutString(std::string_view text) {
    Put(static_cast<std::uint32_t>(text.size()));
    out_.append(text);
  }
  Bytes bytes() const { return AsBytes(out_); }
  std::string Take() { return std::move(out_); }

 private:
  std::string out_;
};

// The reverse, for untrusted bytes: past the end it gives zeros, and ok() turns false for good.
class Decoder {
 public:
  explicit Decoder(Bytes bytes) : rest_(bytes) {}

  template <typename T>
  T Get() {
    const Bytes bytes = GetBytes(sizeof(T));
    return ok_ ? LoadAs<T>(bytes) : T{};
  }
  Bytes GetBytes(std::size_t length) {
    Require(length <= rest_.size());
    if (!ok_) return {};
    return std::exchange(rest_, rest_.subspan(length)).first(length);
  }
  std::string GetString() { return std::string(AsText(GetBytes(Get<std::uint32_t>()))); }
  void Require(bool condition) { ok_ = ok_ && condition; }
  bool ok() const { return ok_; }
  std::size_t remaining() const { return rest_.size(); }

 private:
  Bytes rest_;
  bool ok_ = true;
};

}  // namespace ark
