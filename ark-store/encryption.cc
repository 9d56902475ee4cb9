#include "ark-store/encryption.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sodium.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <mutex>
#include <shared_mutex>

#include "base/codec.h"
#include "base/fd.h"
#include "base/units.h"

namespace ark {
namespace {

constexpr std::string_view kKeyPrefix = "ark-key-1-";
constexpr std::size_t kNonceBytes = crypto_aead_xchacha20poly1305_ietf_NPUBBYTES;
constexpr std::size_t kRandomNonceBytes = 16;
// Bounds the memory of one call, at 1 MiB.
constexpr std::uint64_t kSectorsAtOnce = 2048;

struct Plain {
  std::uint16_t length = 0;
  std::array<std::byte, kSealedPayloadBytes> payload{};
};
struct Sealed {
  std::array<unsigned char, kNonceBytes> nonce;
  std::array<unsigned char, sizeof(Plain) + crypto_aead_xchacha20poly1305_ietf_ABYTES> box;
};
static_assert(sizeof(Sealed) == kSectorBytes);

const unsigned char* Unsigned(const void* bytes) {
  return static_cast<const unsigned char*>(bytes);
}

std::string Hex(std::span<const unsigned char> bytes) {
  std::string hex;
  for (const unsigned char byte : bytes) hex += fmt::format("{:02x}", byte);
  return hex;
}

// Keyed BLAKE2b.
std::array<unsigned char, 32> Derive(const StoreKey& key, std::string_view purpose) {
  ARK_CHECK(sodium_init() >= 0);
  std::array<unsigned char, 32> derived{};
  crypto_generichash(derived.data(), derived.size(), Unsigned(purpose.data()), purpose.size(),
                     key.secret.data(), key.secret.size());
  return derived;
}

class EncryptedFile final : public File {
 public:
  EncryptedFile(std::shared_ptr<File> file, std::string path,
                const std::array<unsigned char, 32>& key)
      : file_(std::move(file)), path_(std::move(path)), key_(key) {}

  // A last sector that cannot be opened counts as full, so that reading it reports the damage.
  Result<std::uint64_t> Size() override {
    const std::shared_lock lock(mutex_);
    return SizeLocked();
  }

  Status Read(std::uint64_t position, MutableBytes into) override {
    std::vector<Sealed> sectors;
    while (!into.empty()) {
      std::uint64_t index = position / kSealedPayloadBytes;
      sectors.resize(
          std::min(DivideUp(position + into.size(), kSealedPayloadBytes) - index, kSectorsAtOnce));
      {
        // An append rewrites the sector that holds the end of the batch before it.
        const std::shared_lock lock(mutex_);
        ARK_TRY(file_->Read(index * kSectorBytes, std::as_writable_bytes(std::span(sectors))));
      }
      for (const Sealed& sealed : sectors) {
        ARK_ASSIGN(const Plain plain, Open(index++, sealed));
        const std::size_t skip = position % kSealedPayloadBytes;
        const std::size_t length = std::min(into.size(), kSealedPayloadBytes - skip);
        if (skip + length > plain.length)
          return Error(ErrorCode::kCorrupt, path_ + " is cut short");
        std::copy_n(plain.payload.begin() + skip, length, into.begin());
        into = into.subspan(length);
        position += length;
      }
    }
    return {};
  }

  Status Write(std::uint64_t position, Bytes bytes) override {
    const std::scoped_lock lock(mutex_);
    ARK_TRY(GrowTo(position));
    return WriteLocked(position, bytes);
  }

  Status Truncate(std::uint64_t size) override {
    const std::scoped_lock lock(mutex_);
    ARK_TRY(GrowTo(size));
    if (const auto length = static_cast<std::uint16_t>(size % kSealedPayloadBytes); length > 0) {
      const std::uint64_t index = size / kSealedPayloadBytes;
      ARK_ASSIGN(Plain plain, Existing(index));
      if (std::exchange(plain.length, length) != length) {
        std::ranges::fill(std::span(plain.payload).subspan(length), std::byte{0});
        ARK_TRY(file_->Write(index * kSectorBytes, BytesOf(Seal(index, plain, NewNonce()))));
      }
    }
    return file_->Truncate(DivideUp(size, kSealedPayloadBytes) * kSectorBytes);
  }

  Status Sync() override { return file_->Sync(); }

 private:
  using Nonce = std::array<unsigned char, kNonceBytes>;

  static Nonce NewNonce() {
    Nonce nonce{};
    randombytes_buf(nonce.data(), kRandomNonceBytes);
    return nonce;
  }

  // The sectors of one write share the random part of their nonces.
  Sealed Seal(std::uint64_t index, const Plain& plain, const Nonce& nonce) const {
    Sealed sealed{nonce, {}};
    std::memcpy(&sealed.nonce[kRandomNonceBytes], &index, sizeof(index));
    crypto_aead_xchacha20poly1305_ietf_encrypt(sealed.box.data(), nullptr, Unsigned(&plain),
                                               sizeof(plain), nullptr, 0, nullptr,
                                               sealed.nonce.data(), key_.data());
    return sealed;
  }

  Result<Plain> Open(std::uint64_t index, const Sealed& sealed) const {
    Plain plain;
    if (std::memcmp(&sealed.nonce[kRandomNonceBytes], &index, sizeof(index)) != 0 ||
        crypto_aead_xchacha20poly1305_ietf_decrypt(
            reinterpret_cast<unsigned char*>(&plain), nullptr, nullptr, sealed.box.data(),
            sealed.box.size(), nullptr, 0, sealed.nonce.data(), key_.data()) != 0 ||
        plain.length > kSealedPayloadBytes) {
      return Error(ErrorCode::kCorrupt,
                   fmt::format("{}: sector {} does not decrypt", path_, index));
    }
    return plain;
  }

  // What a write into the sector must keep. A damaged one becomes zeros, which the checksums of the
  // format above still catch: that lets its pieces be mended one at a time.
  Result<Plain> Existing(std::uint64_t index) const {
    ARK_ASSIGN(const std::uint64_t bytes, file_->Size());
    if (index >= bytes / kSectorBytes) return Plain();
    Sealed sealed{};
    ARK_TRY(file_->Read(index * kSectorBytes, std::as_writable_bytes(std::span(&sealed, 1))));
    return Open(index, sealed).value_or(Plain{.length = kSealedPayloadBytes});
  }

  Result<std::uint64_t> SizeLocked() const {
    ARK_ASSIGN(const std::uint64_t bytes, file_->Size());
    if (bytes < kSectorBytes) return 0;
    const std::uint64_t last = bytes / kSectorBytes - 1;
    ARK_ASSIGN(const Plain plain, Existing(last));
    return last * kSealedPayloadBytes + plain.length;
  }

  Status GrowTo(std::uint64_t size) {
    ARK_ASSIGN(const std::uint64_t old_size, SizeLocked());
    if (size <= old_size) return {};
    return WriteLocked(old_size, std::vector<std::byte>(size - old_size));
  }

  Status WriteLocked(std::uint64_t position, Bytes bytes) {
    const Nonce nonce = NewNonce();
    std::vector<Sealed> sectors;
    while (!bytes.empty()) {
      const std::uint64_t first = position / kSealedPayloadBytes;
      for (sectors.clear(); !bytes.empty() && sectors.size() < kSectorsAtOnce;) {
        const std::uint64_t index = position / kSealedPayloadBytes;
        const std::size_t skip = position % kSealedPayloadBytes;
        const std::size_t length = std::min(bytes.size(), kSealedPayloadBytes - skip);
        Plain plain;
        if (length < kSealedPayloadBytes) {
          ARK_ASSIGN(plain, Existing(index));
        }
        std::copy_n(bytes.begin(), length, plain.payload.begin() + skip);
        plain.length = std::max(plain.length, static_cast<std::uint16_t>(skip + length));
        sectors.push_back(Seal(index, plain, nonce));
        bytes = bytes.subspan(length);
        position += length;
      }
      ARK_TRY(file_->Write(first * kSectorBytes, std::as_bytes(std::span(sectors))));
    }
    return {};
  }

  std::shared_ptr<File> file_;
  std::string path_;
  std::array<unsigned char, 32> key_;
  std::shared_mutex mutex_;
};

class EncryptedFolder final : public Folder {
 public:
  EncryptedFolder(std::shared_ptr<Folder> folder, const StoreKey& key)
      : folder_(std::move(folder)), key_(Derive(key, "sectors")) {}

  std::string PathOf(const std::string& name) const override { return folder_->PathOf(name); }
  Result<std::vector<std::string>> List() override { return folder_->List(); }
  Result<std::shared_ptr<File>> Open(const std::string& name) override {
    return Wrap(name, folder_->Open(name));
  }
  Result<std::shared_ptr<File>> Create(const std::string& name) override {
    return Wrap(name, folder_->Create(name));
  }
  Status Link(const std::vector<NewName>& names) override { return folder_->Link(names); }
  Status Remove(const std::string& name) override { return folder_->Remove(name); }
  Status Sync() override { return folder_->Sync(); }
  Result<FolderSpace> Space() override {
    ARK_ASSIGN(const FolderSpace space, folder_->Space());
    return FolderSpace{space.total_bytes / kSectorBytes * kSealedPayloadBytes,
                       space.free_bytes / kSectorBytes * kSealedPayloadBytes};
  }

 private:
  Result<std::shared_ptr<File>> Wrap(const std::string& name, Result<std::shared_ptr<File>> file) {
    if (!file) return file;
    return std::make_shared<EncryptedFile>(std::move(*file), PathOf(name), key_);
  }

  std::shared_ptr<Folder> folder_;
  std::array<unsigned char, 32> key_;
};

}  // namespace

Result<StoreKey> StoreKey::Create(const std::string& path) {
  ARK_CHECK(sodium_init() >= 0);
  StoreKey key;
  randombytes_buf(key.secret.data(), key.secret.size());
  const std::string text = fmt::format("{}{}\n", kKeyPrefix, Hex(key.secret));
  const std::string doing = "cannot create the key file " + path;
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR));
  if (!file.valid()) return Error::FromErrno(errno, doing);
  std::error_code ignored;
  const Fd folder(open(std::filesystem::absolute(path, ignored).parent_path().c_str(),
                       O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (write(file.get(), text.data(), text.size()) == std::ssize(text) && fsync(file.get()) == 0 &&
      (!folder.valid() || fsync(folder.get()) == 0)) {
    return key;
  }
  const Error failure = Error::FromErrno(errno, doing);
  unlink(path.c_str());
  return failure;
}

Result<StoreKey> StoreKey::Load(const std::string& path) {
  std::ifstream file(path);
  if (!file) return Error::FromErrno(errno, "cannot read the key file " + path);
  std::string text;
  file >> std::setw(256) >> text;
  StoreKey key;
  std::size_t length = 0;
  if (!text.starts_with(kKeyPrefix) ||
      sodium_hex2bin(key.secret.data(), key.secret.size(), &text[kKeyPrefix.size()],
                     text.size() - kKeyPrefix.size(), nullptr, &length, nullptr) != 0 ||
      length != key.secret.size()) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("{} is not a key file, which holds '{}' and 64 hexadecimal digits",
                             path, kKeyPrefix));
  }
  return key;
}

std::string StoreKey::Fingerprint() const {
  const auto derived = Derive(*this, "fingerprint");
  return Hex(std::span(derived).first(8));
}

std::shared_ptr<Folder> EncryptFolder(std::shared_ptr<Folder> folder, const StoreKey& key) {
  return std::make_shared<EncryptedFolder>(std::move(folder), key);
}

}  // namespace ark
