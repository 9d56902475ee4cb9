#pragma once

// Encryption at rest, beneath everything else that a store does; docs/formats/store.md has the
// layout. Each 512-byte sector of a file is sealed by itself, so a power cut that keeps any subset
// of the sectors leaves what it would leave of a plain file.

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "ark-store/files.h"

namespace ark {

// What one sector of an encrypted file holds.
inline constexpr std::size_t kSealedPayloadBytes = 470;

struct StoreKey {
  // Writes a new key to a file that must not exist, durably, for its owner's eyes only.
  static Result<StoreKey> Create(const std::string& path);
  static Result<StoreKey> Load(const std::string& path);
  // Names the key without giving it away.
  std::string Fingerprint() const;

  std::array<unsigned char, 32> secret{};
};

// File names and sizes stay visible. A sector that was changed, or moved to another position,
// reads as kCorrupt.
std::shared_ptr<Folder> EncryptFolder(std::shared_ptr<Folder> folder, const StoreKey& key);

}  // namespace ark
