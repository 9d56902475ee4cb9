#include "switch-ctl/rollout/store.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "base/codec.h"
#include "base/text/ascii.h"
#include "base/text/quantities.h"
#include "base/units.h"
#include "switch-ctl/rules/check.h"

namespace ark::gray {
namespace {

using Transaction = KeyValueStore::Transaction;

constexpr std::string_view kMagic = "ARKG";
constexpr std::uint32_t kVersion = 1;
constexpr const char* kLive = "/ark/gray/live/";
constexpr const char* kHead = "/ark/gray/live/head";
constexpr const char* kRollouts = "/ark/gray/live/rollouts/";
constexpr const char* kSidecars = "/ark/gray/live/sidecars/";

// One fits a transaction, and one transaction can delete them all.
constexpr std::size_t kPartBytes = 512 * kKiB;
constexpr std::uint32_t kPartsMax = 48;
constexpr std::size_t kCompactAfterBytes = 16 * kMiB;

std::string FolderOf(const Parts& parts) { return fmt::format("/ark/gray/rules/{}/", parts.id()); }
std::string KeyOf(const Parts& parts, std::uint32_t index) {
  return fmt::format("{}{:02}", FolderOf(parts), index);
}

template <typename Message>
void Put(Transaction& transaction, std::string key, const Message& message) {
  transaction.writes.push_back({std::move(key), EncodeRecord(message.SerializeAsString())});
}

void Delete(Transaction& transaction, const Parts& parts) {
  for (std::uint32_t index = 0; index < std::min(parts.count(), kPartsMax); ++index) {
    transaction.writes.push_back({KeyOf(parts, index), ""});
  }
}

Transaction GuardedBy(std::string key, KeyValueStore::Revision revision) {
  Transaction transaction;
  transaction.guards.push_back({std::move(key), revision});
  return transaction;
}

Status Parse(const KeyValueStore::Entry& entry, google::protobuf::MessageLite& message) {
  const auto payload = DecodeRecord(entry.value);
  if (!payload) return payload.error().While("reading " + Quote(entry.key));
  if (message.ParseFromArray(payload->data(), static_cast<int>(payload->size()))) return {};
  return Error(ErrorCode::kCorrupt, Quote(entry.key) + " in etcd is damaged");
}

// All but the rules.
Result<View> ParseLive(const std::vector<KeyValueStore::Entry>& entries) {
  View view;
  std::multimap<KeyValueStore::Revision, Report, std::greater<>> reports;
  for (const KeyValueStore::Entry& entry : entries) {
    view.stamp = {std::max(view.stamp.first, entry.modified), entries.size()};
    if (entry.key == kHead) {
      ARK_TRY(Parse(entry, view.head));
      view.head_revision = entry.modified;
    } else if (entry.key.starts_with(kSidecars)) {
      ARK_TRY(Parse(entry, reports.emplace(entry.modified, Report())->second));
    } else if (std::string_view name = entry.key; TakePrefix(name, kRollouts)) {
      Service& service = view.services[std::string(name)];
      ARK_TRY(Parse(entry, service.rollout));
      service.revision = entry.modified;
    }
  }
  for (auto& report : reports) view.sidecars.push_back(std::move(report.second));
  return view;
}

bool Agree(const std::string& name, const Service& service) {
  const Rollout& rollout = service.rollout;
  const auto stages = static_cast<std::uint32_t>(service.rules->stages_size());
  return name == rollout.service() && name == service.rules->service() &&
         Rollout::Phase_IsValid(rollout.phase()) &&
         (rollout.phase() == Rollout::STABLE || rollout.stage() < stages);
}

}  // namespace

std::string EncodeRecord(std::string_view payload) {
  Encoder encoder;
  encoder.PutBytes(AsBytes(kMagic));
  encoder.Put(kVersion);
  encoder.PutBytes(AsBytes(payload));
  return encoder.Take();
}

Result<std::string_view> DecodeRecord(std::string_view value) {
  Decoder decoder(AsBytes(value));
  decoder.Require(AsText(decoder.GetBytes(kMagic.size())) == kMagic);
  const auto version = decoder.Get<std::uint32_t>();
  if (!decoder.ok()) return Error(ErrorCode::kCorrupt, "it is no record of a gray release");
  if (version != kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("it has format {}, and this ark-switch reads format {}; upgrade it",
                             version, kVersion));
  }
  return AsText(decoder.GetBytes(decoder.remaining()));
}

Task<Result<std::shared_ptr<const Rules>>> Store::ReadRules(Parts parts) {
  const std::string folder = FolderOf(parts);
  ARK_CO_ASSIGN(const auto entries, co_await etcd_.List(folder));
  if (entries.size() != parts.count()) {
    co_return Error(ErrorCode::kStale, fmt::format("the rules in {} are gone", folder));
  }
  std::string bytes;
  for (const KeyValueStore::Entry& entry : entries) {
    ARK_CO_ASSIGN(const std::string_view payload, DecodeRecord(entry.value));
    bytes += payload;
  }
  auto rules = std::make_shared<Rules>();
  if (!rules->ParseFromString(bytes)) {
    co_return Error(ErrorCode::kCorrupt, fmt::format("the rules in {} are damaged", folder));
  }
  ARK_CO_TRY(CheckRules(*rules));
  co_return std::shared_ptr<const Rules>(std::move(rules));
}

Task<Result<View>> Store::Read(std::shared_ptr<const View> known) {
  const std::string live = kLive;
  ARK_CO_ASSIGN(const auto entries, co_await etcd_.List(live));
  ARK_CO_ASSIGN(View view, ParseLive(entries));
  for (auto& named : view.services) {
    Service& service = named.second;
    if (known != nullptr && known->services.contains(named.first)) {
      const Service& old = known->services.at(named.first);
      if (old.rollout.rules().id() == service.rollout.rules().id()) service.rules = old.rules;
    }
    if (service.rules == nullptr) {
      ARK_CO_ASSIGN(service.rules, co_await ReadRules(service.rollout.rules()));
    }
    if (!Agree(named.first, service)) {
      co_return Error(ErrorCode::kCorrupt,
                      fmt::format("the rollout of {} does not fit its rules", Quote(named.first)));
    }
  }
  co_return view;
}

// The head names the parts before they exist, so the next writer finds those of one that died; and
// each part is guarded by the head, so one that was overtaken leaves none behind.
Task<Status> Store::Install(std::shared_ptr<const View> view, std::shared_ptr<const Rules> rules,
                            Change change) {
  const std::string bytes = rules->SerializeAsString();
  if (bytes.size() > kPartsMax * kPartBytes) {
    co_return Fault(*rules, rules->line(),
                    "the rules take more than " + FormatSize(kPartsMax * kPartBytes));
  }
  Head head = view->head;
  Parts& parts = *head.mutable_draft();
  parts.set_id(static_cast<std::uint64_t>(view->head_revision) + 1);
  parts.set_count(static_cast<std::uint32_t>(DivideUp(bytes.size(), kPartBytes)));
  Transaction begin = GuardedBy(kHead, view->head_revision);
  Delete(begin, view->head.draft());
  Put(begin, kHead, head);
  ARK_CO_ASSIGN(const KeyValueStore::Revision begun, co_await Commit(std::move(begin)));

  for (std::uint32_t index = 0; index < parts.count(); ++index) {
    Transaction part = GuardedBy(kHead, begun);
    const std::string_view piece = std::string_view(bytes).substr(index * kPartBytes, kPartBytes);
    part.writes.push_back({KeyOf(parts, index), EncodeRecord(piece)});
    ARK_CO_TRY(co_await Commit(std::move(part)));
  }

  const std::string key = kRollouts + rules->service();
  const auto old = view->services.find(rules->service());
  Transaction finish = GuardedBy(kHead, begun);
  finish.guards.push_back({key, old == view->services.end() ? 0 : old->second.revision});
  if (old != view->services.end()) Delete(finish, old->second.rollout.rules());
  *change.plan.mutable_rollout()->mutable_rules() = parts;
  change.head.clear_draft();
  Put(finish, key, change.plan.rollout());
  Put(finish, kHead, change.head);
  ARK_CO_TRY(co_await Commit(std::move(finish)));
  co_return Status();
}

Task<Status> Store::Update(Service service, Rollout next) {
  Transaction transaction = GuardedBy(kRollouts + service.name(), service.revision);
  Put(transaction, kRollouts + service.name(), next);
  ARK_CO_TRY(co_await Commit(std::move(transaction)));
  co_return Status();
}

Task<Status> Store::Remove(std::shared_ptr<const View> view, Service service) {
  Head head = view->head;
  head.set_changes(head.changes() + 1);
  Transaction transaction = GuardedBy(kHead, view->head_revision);
  Put(transaction, kHead, head);
  transaction.writes.push_back({kRollouts + service.name(), ""});
  Delete(transaction, service.rollout.rules());
  ARK_CO_TRY(co_await Commit(std::move(transaction)));
  co_return Status();
}

Task<Status> Store::Publish(Report report, KeyValueStore::Lease lease) {
  Transaction transaction;
  Put(transaction, kSidecars + report.sidecar(), report);
  transaction.writes.back().lease = lease;
  ARK_CO_TRY(co_await Commit(std::move(transaction)));
  co_return Status();
}

Task<Status> Store::Withdraw(std::string sidecar) {
  Transaction transaction;
  transaction.writes.push_back({kSidecars + sidecar, ""});
  ARK_CO_TRY(co_await Commit(std::move(transaction)));
  co_return Status();
}

// Nobody watches etcd, so compacting it costs no reader its place.
Task<Result<KeyValueStore::Revision>> Store::Commit(Transaction transaction) {
  for (const auto& write : transaction.writes) uncompacted_bytes_ += write.value.size();
  const auto revision = co_await etcd_.Commit(std::move(transaction));
  if (revision.Is(ErrorCode::kStale)) {
    co_return Error(ErrorCode::kStale, "the rules or the rollout changed meanwhile; try again");
  }
  if (revision && uncompacted_bytes_ >= kCompactAfterBytes) {
    uncompacted_bytes_ = 0;
    (void)co_await etcd_.Compact(*revision);
  }
  co_return revision;
}

}  // namespace ark::gray
