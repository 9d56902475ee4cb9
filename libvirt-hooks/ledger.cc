#include "libvirt-hooks/ledger.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <thread>

#include "base/units.h"
#include "libvirt-hooks/domain_xml.h"

namespace ark::virt {
namespace {

// Thin. A record takes 4 to 40 KiB, and a guest makes a few each time it boots.
constexpr std::uint64_t kLedgerBytes = 1 * kGiB;
constexpr std::size_t kReadAheadBytes = 256 * kKiB;
// Another hook, listener or command holds the ledger for a moment.
constexpr Duration kTurnLimit = 15s;

constexpr std::array<std::pair<const char*, std::string SnapshotNote::*>, 6> kNoteFields{{
    {"name", &SnapshotNote::name},
    {"consistency", &SnapshotNote::consistency},
    {"libvirt-name", &SnapshotNote::libvirt_name},
    {"libvirt-time", &SnapshotNote::libvirt_time},
    {"memory-file", &SnapshotNote::memory_file},
    {"memory-identity", &SnapshotNote::memory_identity},
}};

std::string LedgerNameOf(const std::string& domain) { return ArkNameOf(domain) + ".libvirt"; }

Result<std::unique_ptr<OpenDisk>> TakeTurn(const std::string& ark_dir, const std::string& name) {
  const BootTime deadline = SystemClock().Now() + kTurnLimit;
  for (;; std::this_thread::sleep_for(20ms)) {
    auto disk = OpenDisk::Open(ark_dir, name, OpenDisk::Mode::kWrite);
    if (!disk.Is(ErrorCode::kBusy) || SystemClock().Now() > deadline) return disk;
  }
}

}  // namespace

Result<Ledger> Ledger::Read(const std::string& ark_dir, const std::string& domain) {
  Ledger ledger;
  ledger.name_ = LedgerNameOf(domain);
  auto disk = OpenDisk::Open(ark_dir, ledger.name_, OpenDisk::Mode::kRead);
  if (disk.Is(ErrorCode::kNotFound)) {
    disk = OpenDisk::Open(ark_dir, ledger.name_ + "@latest", OpenDisk::Mode::kRead);
    if (disk.Is(ErrorCode::kNotFound)) return ledger;
  }
  if (!disk) return disk.error();
  ARK_TRY(ledger.Load(**disk));
  return ledger;
}

Result<Ledger> Ledger::Lock(const std::string& ark_dir, const std::string& domain) {
  Ledger ledger;
  ledger.name_ = LedgerNameOf(domain);
  std::vector<Record> inherited;
  auto disk = TakeTurn(ark_dir, ledger.name_);
  if (disk.Is(ErrorCode::kNotFound)) {
    // A new volume would hide what the stores have under its name, as after a disaster.
    if (auto old = Read(ark_dir, domain)) inherited = std::move(old->records_);
    const Status created = CreateVolume(ark_dir, ledger.name_, kLedgerBytes);
    if (!created && !created.Is(ErrorCode::kExists)) return created.error();
    disk = TakeTurn(ark_dir, ledger.name_);
  }
  ARK_ASSIGN(ledger.writer_, std::move(disk));
  ARK_TRY(ledger.Load(*ledger.writer_));
  if (!ledger.records_.empty()) return ledger;
  ARK_ASSIGN(const std::string head, ledger.writer_->Read(0, kSectorBytes));
  if (ledger.writer_->size() != kLedgerBytes ||
      (head.find_first_not_of('\0') != std::string::npos &&
       Record::Measure(head).value_or(0) == 0)) {
    return Error(ErrorCode::kExists,
                 fmt::format("volume '{}' is not a domain's ledger; give the domain another name",
                             ledger.name_));
  }
  for (Record& record : inherited) ARK_TRY(ledger.Append(std::move(record)));
  return ledger;
}

Status Ledger::Load(OpenDisk& disk) {
  std::string ahead;  // The bytes from `end_` on.
  const auto fill = [&](std::size_t wanted) -> Status {
    if (ahead.size() >= wanted) return {};
    const std::uint64_t from = end_ + ahead.size();
    ARK_ASSIGN(const std::string more,
               disk.Read(from, std::min(std::max(wanted, kReadAheadBytes), disk.size() - from)));
    ahead += more;
    return {};
  };
  for (;;) {
    ARK_TRY(fill(Record::kAlignment));
    const Result<std::size_t> length = Record::Measure(ahead);
    if (!length) return length.error().While(fmt::format("cannot read volume '{}'", name_));
    ARK_TRY(fill(*length));
    std::optional<Record> record = Record::Check(ahead.substr(0, *length));
    if (!record) return {};
    records_.push_back(std::move(*record));
    ahead.erase(0, *length);
    end_ += *length;
  }
}

Status Ledger::Append(Record record) {
  ARK_CHECK(writer_ != nullptr);
  if (record.bytes.size() > writer_->size() - end_) {
    return Error(ErrorCode::kNoSpace,
                 fmt::format("volume '{}' is full; grow it with 'ark resize'", name_));
  }
  ARK_TRY(writer_->Write(end_, record.bytes));
  end_ += record.bytes.size();
  records_.push_back(std::move(record));
  return {};
}

std::vector<const Record*> Ledger::States() const {
  std::vector<const Record*> states;
  for (const Record& record : records_) {
    if (record.kind == Record::Kind::kState) states.push_back(&record);
  }
  std::ranges::stable_sort(states, {}, &Record::time);
  return states;
}

const Record* Ledger::StateAt(WallTime time) const {
  const std::vector<const Record*> states = States();
  const auto later = std::ranges::upper_bound(states, time, {}, &Record::time);
  return later == states.begin() ? nullptr : *(later - 1);
}

Result<std::vector<SnapshotNote>> Ledger::Snapshots() const {
  std::vector<SnapshotNote> notes;
  for (const Record& record : records_) {
    if (record.kind != Record::Kind::kSnapshot) continue;
    ARK_ASSIGN(Fields fields, record.Unpack());
    SnapshotNote& note = notes.emplace_back(SnapshotNote{.time = record.time});
    for (const auto& [key, member] : kNoteFields) note.*member = fields[key];
  }
  return notes;
}

Status Ledger::AddState(WallTime time, const Fields& state) {
  if (const Record* last = StateAt(time);
      last != nullptr && last->Unpack().value_or(Fields()) == state) {
    return {};
  }
  ARK_ASSIGN(Record record, Record::Pack(Record::Kind::kState, time, state));
  return Append(std::move(record));
}

Status Ledger::AddSnapshot(const SnapshotNote& note) {
  Fields fields;
  for (const auto& [key, member] : kNoteFields) fields[key] = note.*member;
  ARK_ASSIGN(Record record, Record::Pack(Record::Kind::kSnapshot, note.time, fields));
  return Append(std::move(record));
}

}  // namespace ark::virt
