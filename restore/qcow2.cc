#include "restore/qcow2.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <libnbd.h>

#include <algorithm>
#include <cerrno>

#include "base/text/json.h"
#include "restore/qcow2_truncation.h"
#include "restore/subprocess.h"

namespace ark {
namespace {

Error Damaged(const std::string& path, std::string_view cause) {
  return {
      ErrorCode::kCorrupt,
      fmt::format("the image {} is damaged ({}); get a good copy, or try 'qemu-img check -r all' "
                  "on a copy of it",
                  path, cause)};
}

Result<ProgramOutput> RunQemuImg(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), "qemu-img");
  auto output = RunProgram(std::move(arguments));
  if (output.Is(ErrorCode::kNotFound)) {
    return Error(ErrorCode::kNotFound, "qemu-img is not in PATH; install the package qemu-utils");
  }
  return output;
}

// Its output, if it succeeds. The last argument is the image.
Result<std::string> Examine(const std::vector<std::string>& arguments) {
  ARK_ASSIGN(ProgramOutput output, RunQemuImg(arguments));
  if (output.ExitedWith(0)) return std::move(output.out);
  return Error(ErrorCode::kCorrupt,
               fmt::format("cannot read the image {}: it is damaged, incomplete or in use: {}",
                           arguments.back(), output.Complaint()));
}

// A private qemu-nbd that serves one image, and ends with the connection.
class NbdServer {
 public:
  Status Start(const std::string& path, bool writable) {
    std::vector<std::string> words{"qemu-nbd", "--format=qcow2", "--cache=writeback", path};
    if (!writable) words.emplace_back("--read-only");
    std::vector<char*> argv = NullTerminated(words);
    return Check(handle_ ? nbd_connect_systemd_socket_activation(get(), argv.data()) : -1,
                 "starting qemu-nbd");
  }
  nbd_handle* get() const { return handle_.get(); }
  // Waits for it to exit.
  void Stop() { handle_.reset(); }

  static Status Check(int outcome, std::string_view doing) {
    if (outcome >= 0) return {};
    const int number = nbd_get_errno();
    return Error::FromErrno(number != 0 ? number : EIO, doing);
  }

 private:
  std::unique_ptr<nbd_handle, decltype(&nbd_close)> handle_{nbd_create(), &nbd_close};
};

// One file of a backing chain.
struct Layer {
  std::string path{};
  std::optional<std::uint64_t> qcow2_file_bytes{};
};

Result<Layer> CheckLayer(const Json& info) {
  Layer layer{.path = info["filename"].AsString().value_or("")};
  if (info["encrypted"].IsTrue() || info["format-specific"]["data"]["data-file"].AsString()) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("the image {} is encrypted or has an external data file; make a plain "
                             "one with 'qemu-img convert'",
                             layer.path));
  }
  if (info["format"].AsString() != "qcow2") return layer;

  const Fd file(open(layer.path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return Error::FromErrno(errno, "cannot open " + layer.path);
  const auto file_bytes = static_cast<std::uint64_t>(lseek(file.get(), 0, SEEK_END));
  ARK_ASSIGN(const bool ends_early, Qcow2EndsEarly(file.get(), file_bytes, layer.path));
  if (ends_early) return Damaged(layer.path, "it is truncated");
  layer.qcow2_file_bytes = file_bytes;

  constexpr int kOnlyLeaks = 3;
  ARK_ASSIGN(const ProgramOutput check, RunQemuImg({"check", "-q", "-f", "qcow2", layer.path}));
  if (!check.ExitedWith(0) && !check.ExitedWith(kOnlyLeaks))
    return Damaged(layer.path, check.Complaint().substr(0, check.Complaint().find('\n')));
  return layer;
}

// Ascending and without gaps, from offset 0.
Result<std::vector<Extent>> MapChain(const std::string& path, const std::vector<Layer>& layers) {
  ARK_ASSIGN(const std::string map, Examine({"map", "--output=json", "-f", "qcow2", path}));
  std::vector<Extent> extents;
  const Layer* truncated = nullptr;
  ARK_TRY(Json::ParseEach(map, [&](const Json& entry) {
    const ByteRange range{entry["start"].AsUnsigned().value_or(0),
                          entry["length"].AsUnsigned().value_or(0)};
    const bool zero = entry["zero"].IsTrue();
    AppendExtent(extents, {range, zero ? BlockState::kZero : BlockState::kData});
    // QEMU calls what lies past the end of the file "data" and "zero" at once.
    const std::uint64_t depth = entry["depth"].AsUnsigned().value_or(0);
    const auto offset = entry["offset"].AsUnsigned();
    if (!entry["data"].IsTrue() || !offset || depth >= layers.size()) return;
    const auto& file_bytes = layers[depth].qcow2_file_bytes;
    if (file_bytes && *offset + range.length > *file_bytes) truncated = &layers[depth];
  }));
  if (truncated != nullptr) return Damaged(truncated->path, "it is truncated");
  return extents;
}

class Qcow2Source final : public CopySource {
 public:
  Qcow2Source(std::string path, std::vector<Extent> extents, std::uint64_t size)
      : path_(std::move(path)), extents_(std::move(extents)), size_(size) {}
  Status Start() { return server_.Start(path_, /*writable=*/false); }

  std::uint64_t size() const override { return size_; }
  Task<Result<std::vector<Extent>>> Map(ByteRange range) override {
    std::vector<Extent> rest;
    for (const auto& [known, state] : extents_) {
      const std::uint64_t begin = std::max(known.offset, range.offset);
      if (known.Overlaps(range)) rest.push_back({{begin, known.end() - begin}, state});
    }
    co_return rest;
  }
  Task<Status> Read(std::uint64_t offset, MutableBytes into) override {
    if (nbd_pread(server_.get(), into.data(), into.size(), offset, 0) < 0) {
      co_return Damaged(path_, fmt::format("its data at offset {} cannot be read", offset));
    }
    co_return Status{};
  }

 private:
  std::string path_;
  std::vector<Extent> extents_;
  std::uint64_t size_;
  NbdServer server_;
};

class Qcow2Target final : public CopyTarget {
 public:
  explicit Qcow2Target(std::unique_ptr<PendingFile> file)
      : file_(std::move(file)), doing_("writing " + file_->path()) {}
  Status Start() { return server_.Start(file_->PathForOthers(), /*writable=*/true); }

  Task<Status> Write(std::uint64_t offset, Buffer data) override {
    co_return NbdServer::Check(nbd_pwrite(server_.get(), data.data(), data.size(), offset, 0),
                               doing_);
  }
  Task<Status> Finish() override {
    ARK_CO_TRY(NbdServer::Check(nbd_flush(server_.get(), 0), doing_));
    ARK_CO_TRY(NbdServer::Check(nbd_shutdown(server_.get(), 0), doing_));
    server_.Stop();
    co_return file_->Publish();
  }

 private:
  std::unique_ptr<PendingFile> file_;
  std::string doing_;
  NbdServer server_;
};

}  // namespace

Result<ProbedImage> ProbeImage(const std::string& path) {
  ARK_ASSIGN(const std::string text, Examine({"info", "--output=json", path}));
  ARK_ASSIGN(const Json info, Json::Parse(text));
  return ProbedImage{info["format"].AsString().value_or(""),
                     info["backing-filename"].AsString().value_or("")};
}

Result<OpenedImage> OpenQcow2(const std::string& path) {
  ARK_ASSIGN(const std::string text,
             Examine({"info", "--output=json", "--backing-chain", "-f", "qcow2", path}));
  ARK_ASSIGN(const Json chain, Json::Parse(text));
  OpenedImage image{.format = ImageFormat::kQcow2};
  std::vector<Layer> layers;
  std::uint64_t size = 0;
  for (const Json& info : chain.Elements()) {
    ARK_ASSIGN(Layer layer, CheckLayer(info));
    if (layers.empty()) {
      size = info["virtual-size"].AsUnsigned().value_or(0);
    } else {
      image.backing_files.push_back(layer.path);
    }
    layers.push_back(std::move(layer));
  }
  ARK_TRY(CheckImageSize(path, size));
  ARK_ASSIGN(std::vector<Extent> extents, MapChain(path, layers));
  auto source = std::make_unique<Qcow2Source>(path, std::move(extents), size);
  ARK_TRY(source->Start());
  image.source = std::move(source);
  return image;
}

Result<std::unique_ptr<CopyTarget>> CreateQcow2(std::unique_ptr<PendingFile> file,
                                                std::uint64_t size) {
  ARK_ASSIGN(const ProgramOutput output, RunQemuImg({"create", "-q", "-f", "qcow2",
                                                     file->PathForOthers(), std::to_string(size)}));
  if (!output.ExitedWith(0)) {
    return Error(ErrorCode::kIo,
                 fmt::format("cannot create {}: {}", file->path(), output.Complaint()));
  }
  auto target = std::make_unique<Qcow2Target>(std::move(file));
  ARK_TRY(target->Start());
  return std::unique_ptr<CopyTarget>(std::move(target));
}

}  // namespace ark
