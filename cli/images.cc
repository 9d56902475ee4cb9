// ark import, export

#include <fmt/format.h>

#include <thread>

#include "base/text/quantities.h"
#include "cli/export.h"
#include "cli/recovery/instant.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "proto/agent/history_control.h"
#include "restore/image.h"
#include "restore/salvage.h"

namespace ark {
namespace {

// For the stores to take the last writes of a volume that is in use.
constexpr Duration kSyncLimit = 30s;
// For the agent to notice that the writer of an abandoned volume has gone.
constexpr Duration kDiscardLimit = 3s;

Parameter FormatOption(std::string help) {
  return Option("--format", "raw|qcow2", std::move(help));
}
Parameter LimitOption() {
  return Option("--bwlimit", "RATE", "Bytes per second, such as 50M; 0 for no limit");
}
Parameter PoolOption() { return Option("--pool", "POOL", "Where the new volume lives"); }
Parameter PointArgument() {
  return Argument("POINT", "VOLUME@WHEN, such as db@latest, db@14:03:07 or db@-5m");
}

Result<std::optional<ImageFormat>> GivenFormat(Invocation& call) {
  if (!call.Has("--format")) return std::optional<ImageFormat>();
  ARK_ASSIGN(const std::string format, call.Choice("--format", {"raw", "qcow2"}));
  return std::optional(format == "raw" ? ImageFormat::kRaw : ImageFormat::kQcow2);
}

Result<std::uint64_t> GivenLimit(Invocation& call) {
  return call.Has("--bwlimit") ? call.Rate("--bwlimit") : 0;
}

std::string_view NameOf(ImageFormat format) {
  return format == ImageFormat::kRaw ? "raw" : "qcow2";
}

// Pasted into another command, it names the same point.
std::string Spell(const std::string& volume, std::optional<WallTime> time) {
  return time ? fmt::format("{}@{}", volume, FormatTime(*time)) : volume;
}

Result<std::uint64_t> CopyWithProgress(Invocation& call, Reactor& reactor, const std::string& label,
                                       CopySource& source, CopyTarget& target) {
  ProgressBar bar(label);
  CopyOptions options{
      .progress = [&bar](std::uint64_t done, std::uint64_t total) { bar.Update(done, total); }};
  ARK_ASSIGN(options.bytes_per_second, GivenLimit(call));
  return RunTask(reactor, CopyData(reactor, source, target, options));
}

// Ctrl-C also reaches the programs that help with a copy, whose failures would then mislead.
Error Abandoned(const Error& cause, std::string_view doing, std::string_view left) {
  return {cause.code(), fmt::format("cannot {}: {}. {}", doing,
                                    Interrupted() ? "interrupted" : cause.message(), left)};
}

class VolumeTarget final : public CopyTarget {
 public:
  explicit VolumeTarget(Volume& volume) : volume_(volume) {}
  Task<Status> Write(std::uint64_t offset, Buffer data) override {
    return volume_.Write(offset, std::move(data));
  }
  Task<Status> Finish() override { co_return Status(); }

 private:
  Volume& volume_;
};

// If this fails, the manager removes the volume by itself later.
void Discard(ManagerClient& manager, const v1::VolumeRecord& staged) {
  v1::RemoveVolumeRequest request;
  request.set_name(staged.name());
  const BootTime deadline = SystemClock().Now() + kDiscardLimit;
  while (manager.Call(manager_rpc::kRemoveVolume, request, kDiscardLimit).Is(ErrorCode::kBusy) &&
         SystemClock().Now() < deadline) {
    std::this_thread::sleep_for(20ms);
  }
}

// The volume gets its name only once it is whole. Returns the bytes written.
Result<std::uint64_t> CopyToNewVolume(Invocation& call, Session& session, CopySource& source,
                                      const std::string& name, const std::string& label) {
  v1::CreateVolumeRequest request;
  request.set_name(name);
  request.set_size(source.size());
  request.set_pool(call.Text("--pool"));
  request.set_staged(true);
  CatchInterrupts();
  ARK_ASSIGN(const v1::VolumeRecord staged,
             session.manager().Call(manager_rpc::kCreateVolume, request));

  std::uint64_t written = 0;
  const Status filled = session.Change(staged.name(), [&](Volume& volume) -> Status {
    VolumeTarget target(volume);
    ARK_ASSIGN(written, CopyWithProgress(call, session.reactor(), label, source, target));
    return {};
  });
  if (!filled) {
    Discard(session.manager(), staged);
    return Abandoned(filled.error(), fmt::format("fill volume '{}'", name),
                     "No volume was created");
  }
  v1::UpdateVolumesRequest publish;
  v1::VolumeChange& change = *publish.add_changes();
  change.set_id(staged.id());
  change.set_publish(true);
  if (const auto published = session.manager().Call(manager_rpc::kUpdateVolumes, publish);
      !published) {
    // By its made-up name, so this does nothing if only the answer was lost.
    Discard(session.manager(), staged);
    return published.error();
  }
  return written;
}

Status Import(Invocation& call) {
  const std::string& path = call.Text("FILE");
  ARK_ASSIGN(const std::string name, call.Name("NAME"));
  ARK_ASSIGN(const std::optional<ImageFormat> format, GivenFormat(call));
  ARK_TRY(GivenLimit(call));
  ARK_ASSIGN(const OpenedImage image, OpenImage(path, format));
  if (!image.backing_files.empty()) {
    Note(fmt::format("Reading backing files too: {}", fmt::join(image.backing_files, ", ")));
  }
  if (image.padding_bytes != 0) {
    Note(fmt::format("The image ends inside a sector; {} zero bytes complete it.",
                     image.padding_bytes));
  }
  ARK_ASSIGN(const auto session, Session::Start(call.ark_dir()));
  ARK_ASSIGN(const std::uint64_t written,
             CopyToNewVolume(call, *session, *image.source, name, "Importing"));
  const std::uint64_t size = image.source->size();
  call.Report(Json::Object({{"name", name},
                            {"size", size},
                            {"copied", written},
                            {"file", path},
                            {"format", NameOf(image.format)}}),
              fmt::format("Imported {} ({}) as {}: {}, of which {} is data.", path,
                          NameOf(image.format), name, FormatSize(size), FormatSize(written)));
  return {};
}

// A volume named without @WHEN is taken as it is now. Without a writer it is read where it lives,
// which needs no history; with one, only a point is consistent.
class Origin {
 public:
  explicit Origin(Session& session) : session_(session) {}

  Status Open(const std::string& ark_dir, PointName point) {
    name_ = point.volume;
    if (point.kind == PointName::Kind::kLive) {
      ARK_ASSIGN(const v1::VolumeAndMap found, FindVolume(session_.manager(), name_));
      if (!found.volume().has_holder()) {
        idle_ = found.volume();
      } else if (const auto synced = SyncVolume(ark_dir, name_, kSyncLimit)) {
        point.kind = PointName::Kind::kLatest;
      } else {
        return synced.error().While(
            fmt::format("volume '{}' is in use, so it is copied from its history", name_));
      }
    }
    ARK_ASSIGN(volume_, session_.OpenForReading(point));
    return {};
  }
  Volume& volume() const { return *volume_; }

  Status CheckUnchanged() const {
    if (!idle_) return {};
    ARK_ASSIGN(const v1::VolumeAndMap now, FindVolume(session_.manager(), name_));
    if (now.volume().id() == idle_->id() && now.volume().writer_epoch() == idle_->writer_epoch())
      return {};
    return Error(
        ErrorCode::kBusy,
        fmt::format("volume '{0}' was opened for writing meanwhile; export {0}@latest", name_));
  }

 private:
  Session& session_;
  std::string name_;
  std::optional<v1::VolumeRecord> idle_;
  std::unique_ptr<Volume> volume_;
};

Status Export(Invocation& call) {
  ARK_ASSIGN(const PointName point, CheckExport(call));
  ARK_ASSIGN(const auto session, Session::Start(call.ark_dir()));
  Origin origin(*session);
  if (const Status opened = origin.Open(call.ark_dir(), point); !opened) {
    return ExplainIfGroup(session->manager(), point.volume, opened.error());
  }
  DeviceSource data(origin.volume());
  return RunExport(call, session->reactor(),
                   {data, point.volume, origin.volume().point_time(),
                    [&origin] { return origin.CheckUnchanged(); }});
}

Status ReportExport(const Invocation& call, bool stdout_is_taken, Json json, std::string text,
                    const std::vector<ByteRange>& lost) {
  Json ranges = Json::Array();
  for (const ByteRange& range : lost) {
    ranges.Push(Json::Object({{"offset", range.offset}, {"length", range.length}}));
    text += fmt::format("\nLost: {} bytes at offset {}", range.length, range.offset);
  }
  json.Set("lost", ranges);
  if (stdout_is_taken) {
    Note(call.json() ? json.Dump() : text);
  } else {
    call.Report(json, text);
  }
  if (lost.empty()) return {};
  return Error(
      ErrorCode::kCorrupt,
      fmt::format(
          "{} was written with zeros for the ranges that are lost; check its filesystem before use",
          call.Text("FILE")));
}

const CommandFamily kFamily(Section::kImages, [] {
  return std::vector<Command>{
      {"import",
       "Make a volume from a raw or qcow2 image",
       Import,
       {Argument("FILE", "An image file or a block device"), Argument("NAME", "The new volume"),
        FormatOption("By default it is detected; give it for an image that you do not trust"),
        LimitOption(), PoolOption()}},
      {"export", "Write a point to an image, a block device or a pipe", Export,
       ExportParameters()}};
});

}  // namespace

std::vector<Parameter> ExportParameters() {
  return {PointArgument(),
          Argument("FILE", "A file, a block device, a pipe, or - for standard output"),
          FormatOption("Of FILE").Default("raw"), LimitOption(),
          Flag("--salvage", "Write zeros for what is damaged beyond repair, and list it")};
}

Result<PointName> CheckExport(Invocation& call) {
  ARK_TRY(GivenFormat(call));
  ARK_TRY(GivenLimit(call));
  return call.Point("POINT");
}

Status RunExport(Invocation& call, Reactor& reactor, const ExportSource& source) {
  const std::string& path = call.Text("FILE");
  ARK_ASSIGN(const std::optional<ImageFormat> given, GivenFormat(call));
  const ImageFormat format = given.value_or(ImageFormat::kRaw);
  const std::string resolved = Spell(source.volume, source.time);
  ARK_ASSIGN(const Destination destination, InspectDestination(path));
  if (destination == Destination::kFile || destination == Destination::kBlockDevice) {
    ARK_TRY(call.Confirm(
        fmt::format("{} exists, and exporting to it destroys what it holds", Quote(path))));
  }
  if (!given && path.ends_with(".qcow2"))
    Note("The image will be raw, despite its name; --format qcow2 changes that.");

  CatchInterrupts();
  const std::uint64_t size = source.data.size();
  ARK_ASSIGN(const auto target, CreateImage(path, destination, format, size));
  SalvagingSource salvaging(source.data);
  CopySource& data = call.Has("--salvage") ? salvaging : source.data;
  const auto copy = [&]() -> Result<std::uint64_t> {
    ARK_ASSIGN(const std::uint64_t bytes,
               CopyWithProgress(call, reactor, "Exporting", data, *target));
    if (source.validate) ARK_TRY(source.validate());
    ARK_TRY(RunTask(reactor, target->Finish()));
    return bytes;
  };
  const Result<std::uint64_t> written = copy();
  if (!written) {
    return Abandoned(
        written.error(), "export " + resolved,
        IsWrittenInPlace(destination) ? "What was written is incomplete" : "No file was written");
  }
  return ReportExport(call, destination == Destination::kStandardOutput,
                      Json::Object({{"point", resolved},
                                    {"at", source.time},
                                    {"file", path},
                                    {"format", NameOf(format)},
                                    {"size", size},
                                    {"copied", *written}}),
                      fmt::format("Exported {} to {} ({}): {}, of which {} is data.", resolved,
                                  path, NameOf(format), FormatSize(size), FormatSize(*written)),
                      salvaging.Lost());
}

}  // namespace ark
