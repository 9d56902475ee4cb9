#include "tests/sim/memory_folder.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/codec.h"
#include "base/units.h"

namespace ark {

class MemoryFolder::MemoryFile final : public File {
 public:
  explicit MemoryFile(MemoryFolder& folder) : folder_(folder) {}

  Result<std::uint64_t> Size() override { return bytes_.size(); }

  Status Read(std::uint64_t position, MutableBytes into) override {
    if (position + into.size() > bytes_.size())
      return Error(ErrorCode::kCorrupt, "the file is cut short");
    std::ranges::copy(AsBytes(bytes_).subspan(position, into.size()), into.begin());
    folder_.read_bytes_ += into.size();
    return {};
  }

  Status Write(std::uint64_t position, Bytes bytes) override {
    const std::uint64_t end = position + bytes.size();
    if (end > bytes_.size() &&
        folder_.used_bytes() + end - bytes_.size() > folder_.capacity_bytes_) {
      return Error(ErrorCode::kNoSpace, "No space left on device");
    }
    const bool dead = folder_.failing() && folder_.failed_;
    Status allowed = folder_.Change();
    if (dead) return allowed;
    if (!allowed) bytes = bytes.first(RoundDown(bytes.size() / 2, kSectorBytes));
    if (bytes.empty()) return allowed;
    Remember(position, position + bytes.size());
    bytes_.resize(std::max(bytes_.size(), position + bytes.size()));
    bytes_.replace(position, bytes.size(), AsText(bytes));
    return allowed;
  }

  Status Truncate(std::uint64_t size) override {
    ARK_TRY(folder_.Change());
    Remember(size, bytes_.size());
    bytes_.resize(size);
    return {};
  }

  Status Sync() override {
    ARK_TRY(folder_.Change());
    ++folder_.syncs_;
    Settle();
    return {};
  }

  void CutPower(std::mt19937_64& random) {
    const auto [least, most] = std::minmax({synced_size_, bytes_.size()});
    const std::array sizes{least, most, least + random() % (most - least + 1)};
    bytes_.resize(RoundUp(most, kSectorBytes));
    const std::uint64_t loss = random() % 3;  // None, some, or all.
    for (const auto& [position, old] : synced_sectors_) {
      if (position < bytes_.size() && random() % 2 < loss)
        bytes_.replace(position, kSectorBytes, old);
    }
    bytes_.resize(sizes.at(random() % sizes.size()));
    Settle();
  }

  std::string& bytes() { return bytes_; }

 private:
  void Remember(std::uint64_t begin, std::uint64_t end) {
    for (auto position = RoundDown(begin, kSectorBytes); position < end; position += kSectorBytes) {
      std::string old = bytes_.substr(std::min(position, bytes_.size()), kSectorBytes);
      old.resize(kSectorBytes);
      synced_sectors_.emplace(position, std::move(old));
    }
  }
  void Settle() {
    synced_sectors_.clear();
    synced_size_ = bytes_.size();
  }

  MemoryFolder& folder_;
  std::string bytes_;
  std::uint64_t synced_size_ = 0;
  std::map<std::uint64_t, std::string> synced_sectors_;  // Of those changed since, by position.
};

Status MemoryFolder::Change() {
  if (!failing()) {
    changes_left_ -= std::min<std::uint64_t>(changes_left_, 1);
    return {};
  }
  --failures_left_;
  failed_ = true;
  return Error(ErrorCode::kIo, "Input/output error");
}

void MemoryFolder::FailAfter(std::uint64_t changes, std::uint64_t failures) {
  changes_left_ = changes;
  failures_left_ = failures;
  failed_ = false;
}

Result<std::vector<std::string>> MemoryFolder::List() {
  std::vector<std::string> names;
  names.reserve(files_.size());
  for (const auto& [name, file] : files_) names.push_back(name);
  return names;
}

Result<std::shared_ptr<File>> MemoryFolder::Open(const std::string& name) {
  const auto file = files_.find(name);
  if (file == files_.end()) return Error(ErrorCode::kNotFound, PathOf(name) + " does not exist");
  return file->second;
}

Result<std::shared_ptr<File>> MemoryFolder::Create(const std::string& name) {
  if (!files_.contains(name)) {
    ARK_TRY(Change());
    files_.emplace(name, std::make_shared<MemoryFile>(*this));
    removed_.clear();
  }
  return Open(name);
}

Status MemoryFolder::Link(const std::vector<NewName>& names) {
  for (const auto& [existing, added] : names) {
    ARK_TRY(Open(existing));
    ARK_TRY(Change());
    files_.emplace(added, files_.at(existing));
    removed_.clear();
  }
  return {};
}

Status MemoryFolder::Remove(const std::string& name) {
  ARK_TRY(Change());
  if (auto file = files_.extract(name)) removed_.insert(std::move(file));
  return {};
}

Status MemoryFolder::Sync() {
  ARK_TRY(Change());
  removed_.clear();
  return {};
}

Result<FolderSpace> MemoryFolder::Space() {
  return FolderSpace{capacity_bytes_, capacity_bytes_ - std::min(capacity_bytes_, used_bytes())};
}

void MemoryFolder::CutPower(std::mt19937_64& random) {
  Revive();
  for (auto& [name, file] : std::exchange(removed_, {})) {
    if (random() % 2 == 0) files_.emplace(name, std::move(file));
  }
  for (const auto& [name, file] : files_) file->CutPower(random);
}

std::uint64_t MemoryFolder::used_bytes() const {
  std::uint64_t bytes = 0;
  std::set<const MemoryFile*> seen;
  for (const auto& [name, file] : files_) {
    if (seen.insert(file.get()).second) bytes += file->bytes().size();
  }
  return bytes;
}

const std::string& MemoryFolder::Contents(const std::string& name) const {
  return files_.at(name)->bytes();
}

void MemoryFolder::FlipBit(const std::string& name, std::uint64_t position) {
  files_.at(name)->bytes().at(position) ^= 0x10;
}

}  // namespace ark
