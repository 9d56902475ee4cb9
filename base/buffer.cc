#include "base/buffer.h"

#include <algorithm>
#include <bit>

#include "base/copy.h"
#include "base/recycler.h"
#include "base/result.h"

namespace ark {

static_assert(std::endian::native == std::endian::little,
              "stored and wire structs are copied as they lie in memory");

Buffer Buffer::Allocate(std::size_t size) {
  Buffer buffer;
  if (size == 0) return buffer;
  buffer.owner_ = new (TakeMemory(sizeof(Owner))) Owner{1, TakeMemory(size), size};
  buffer.data_ = static_cast<std::byte*>(buffer.owner_->memory);
  buffer.size_ = size;
  return buffer;
}

Buffer Buffer::Zeroed(std::size_t size) {
  Buffer buffer = Allocate(size);
  std::ranges::fill(buffer.bytes(), std::byte{0});
  return buffer;
}

Buffer Buffer::CopyOf(Bytes bytes) {
  Buffer buffer = Allocate(bytes.size());
  CopyBytes(bytes, buffer.data());
  return buffer;
}

Buffer Buffer::Slice(std::size_t offset, std::size_t length) const {
  ARK_CHECK(offset <= size_ && length <= size_ - offset);
  Buffer part = *this;
  part.data_ += offset;
  part.size_ = length;
  return part;
}

void Buffer::Release(Owner* owner) noexcept {
  ReturnMemory(owner->memory, owner->bytes);
  ReturnMemory(owner, sizeof(Owner));
}

bool IsAllZero(Bytes bytes) {
  return bytes.empty() || (bytes[0] == std::byte{0} &&
                           std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

}  // namespace ark
