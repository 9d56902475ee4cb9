#include "switch-ctl/runtime/program.h"

#include <fmt/core.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <bit>
#include <optional>
#include <span>

#include "base/crc32c.h"
#include "switch-ctl/runtime/channel.h"
#include "switch-ctl/runtime/p4runtime.pb.h"

namespace ark {
namespace {

struct Field {
  std::string_view name;
  int bits;
};

struct Schema {
  std::vector<Field> fields;
  std::string_view action;
  std::vector<Field> params;
  bool ends_in_prefix = false;
};

Schema SchemaOf(SwitchTable table) {
  const Field service{"service", 8};
  const Field tenant{"tenant", 32};
  const Field address{"address", 32};
  const Field group{"group", 16};
  const Field next_hop{"next_hop", 16};
  switch (table) {
    case SwitchTable::kNextHop:
      return {{next_hop}, "forward", {{"port", 9}, {"source_mac", 48}, {"destination_mac", 48}}};
    case SwitchTable::kRoute:
      return {{address}, "set_next_hop", {next_hop}, true};
    case SwitchTable::kBucket:
      return {{group, {"bucket", 8}}, "set_next_hop", {next_hop}};
    case SwitchTable::kGrayFlow:
      return {{service,
               tenant,
               {"source", 32},
               {"destination", 32},
               {"source_port", 16},
               {"destination_port", 16}},
              "set_group",
              {group}};
    case SwitchTable::kGraySource:
    case SwitchTable::kGrayDestination:
      return {{service, tenant, address}, "set_group", {group}, true};
    case SwitchTable::kGrayTenant:
      return {{service, tenant}, "set_group", {group}};
    case SwitchTable::kGrayShare:
      return {{service}, "set_share", {group, {"slots", 16}}};
    case SwitchTable::kShard:
      return {{service, {"shard", 6}}, "set_group", {group}};
    case SwitchTable::kVip:
      break;
  }
  return {{address},
          "serve",
          {service,
           {"tenant_mask", 32},
           {"source_mask", 32},
           {"destination_mask", 32},
           {"port_mask", 16}}};
}

Error Unfit(std::string message) { return {ErrorCode::kUnsupported, std::move(message)}; }

// A compiler may qualify a name, but the alias is its shortest unique ending.
template <typename Objects>
const typename Objects::value_type* FindObject(const Objects& objects, std::string_view name) {
  for (const auto& object : objects) {
    if (object.preamble().name() == name || object.preamble().alias() == name) return &object;
  }
  return nullptr;
}

// The ids of `wanted`, which must be all that `offered` has.
template <typename Offered>
Result<std::vector<std::uint32_t>> BindFields(const Offered& offered,
                                              const std::vector<Field>& wanted) {
  std::vector<std::uint32_t> ids;
  for (const Field& field : wanted) {
    const auto found = std::find_if(offered.begin(), offered.end(), [&field](const auto& each) {
      return each.name() == field.name && each.bitwidth() == field.bits;
    });
    if (found == offered.end()) {
      return Unfit(fmt::format("it has no field {} of {} bits", field.name, field.bits));
    }
    ids.push_back(found->id());
  }
  if (std::cmp_not_equal(offered.size(), wanted.size())) {
    return Unfit(fmt::format("it has {} fields instead of {}", offered.size(), wanted.size()));
  }
  return ids;
}

// Big-endian and as short as can be, which for zero is one byte.
void PutNumber(std::uint64_t value, std::string& into) {
  into.clear();
  const int bits = std::max(1, static_cast<int>(std::bit_width(value)));
  for (int shift = (bits - 1) / 8 * 8; shift >= 0; shift -= 8) {
    into.push_back(static_cast<char>(value >> shift));
  }
}

// Older servers pad to the field's width.
std::optional<std::uint64_t> GetNumber(const std::string& bytes) {
  std::uint64_t value = 0;
  for (const char byte : bytes) {
    if (value >> 56 != 0) return std::nullopt;
    value = value << 8 | static_cast<std::uint8_t>(byte);
  }
  return value;
}

std::size_t IndexOf(const std::vector<std::uint32_t>& ids, std::uint32_t id) {
  return static_cast<std::size_t>(std::ranges::find(ids, id) - ids.begin());
}

class FirstError final : public google::protobuf::io::ErrorCollector {
 public:
  void AddError(int line, int /*column*/, const std::string& message) override {
    if (text.empty()) text = fmt::format("{}: {}", line + 1, message);
  }
  std::string text;
};

Status ParseP4Info(const std::string& path, const std::string& contents, p4::P4Info& info) {
  // Every binary P4Info has this byte, as the tag of a table.
  if (contents.find('\x12') != std::string::npos) {
    if (info.ParseFromString(contents)) return {};
    return Error(ErrorCode::kInvalid, fmt::format("{} is not a P4Info", path));
  }
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  if (parser.ParseFromString(contents, &info)) return {};
  // To skip what we do not know would load a different P4Info. The binary form keeps it all.
  return Error(ErrorCode::kInvalid,
               fmt::format("{}:{} If it is a P4Info, have the compiler write it in binary (.bin)",
                           path, error.text));
}

}  // namespace

Result<SwitchProgram> SwitchProgram::Bind(const p4::P4Info& info) {
  SwitchProgram program;
  for (std::size_t index = 0; index < kSwitchTables; ++index) {
    const auto which = static_cast<SwitchTable>(index);
    auto table = BindTable(info, which, program.sizes_.at(index));
    if (!table) {
      return table.error().While(fmt::format("the program is not Ark's: table {}", NameOf(which)));
    }
    program.tables_.at(index) = std::move(*table);
  }
  return program;
}

Result<SwitchProgram::Table> SwitchProgram::BindTable(const p4::P4Info& info, SwitchTable which,
                                                      std::uint64_t& size) {
  const Schema schema = SchemaOf(which);
  const p4::P4Info::Table* table = FindObject(info.tables(), NameOf(which));
  if (!table) return Unfit("it is missing");
  size = static_cast<std::uint64_t>(std::max<std::int64_t>(table->size(), 0));
  Table bound{.id = table->preamble().id(), .ends_in_prefix = schema.ends_in_prefix};
  ARK_ASSIGN(bound.field_ids, BindFields(table->match_fields(), schema.fields));
  for (const p4::P4Info::MatchField& field : table->match_fields()) {
    const bool prefix = schema.ends_in_prefix && field.id() == bound.field_ids.back();
    if (field.match_type() != (prefix ? field.LPM : field.EXACT)) {
      return Unfit(
          fmt::format("{} is not matched {}", field.name(), prefix ? "by prefix" : "exactly"));
    }
  }
  const p4::P4Info::Action* action = FindObject(info.actions(), schema.action);
  if (!action ||
      std::none_of(table->action_refs().begin(), table->action_refs().end(),
                   [action](const auto& ref) { return ref.id() == action->preamble().id(); })) {
    return Unfit(fmt::format("it has no action {}", schema.action));
  }
  bound.action_id = action->preamble().id();
  auto params = BindFields(action->params(), schema.params);
  if (!params) return params.error().While(fmt::format("action {}", schema.action));
  bound.param_ids = std::move(*params);
  return bound;
}

void SwitchProgram::Encode(SwitchTable table, const SwitchUpdate& update,
                           p4::TableEntry& into) const {
  const Table& bound = At(table);
  const auto& [key, params] = update.entry;
  into.set_table_id(bound.id);
  for (std::size_t index = 0; index < bound.field_ids.size(); ++index) {
    const bool prefix = bound.ends_in_prefix && index + 1 == bound.field_ids.size();
    // A field that matches everything must be left out.
    if (prefix && key.open_bits == 32) break;
    p4::FieldMatch& match = *into.add_match();
    match.set_field_id(bound.field_ids[index]);
    if (prefix) match.mutable_lpm()->set_prefix_len(static_cast<int>(32 - key.open_bits));
    PutNumber(key.fields.at(index), prefix ? *match.mutable_lpm()->mutable_value()
                                           : *match.mutable_exact()->mutable_value());
  }
  if (update.kind == SwitchUpdate::Kind::kDelete) return;
  p4::Action& action = *into.mutable_action()->mutable_action();
  action.set_action_id(bound.action_id);
  for (std::size_t index = 0; index < bound.param_ids.size(); ++index) {
    p4::Action::Param& param = *action.add_params();
    param.set_param_id(bound.param_ids[index]);
    PutNumber(params.at(index), *param.mutable_value());
  }
}

Result<SwitchEntry> SwitchProgram::Decode(SwitchTable table, const p4::TableEntry& entry) const {
  const Table& bound = At(table);
  SwitchEntry decoded{.key = {.open_bits = bound.ends_in_prefix ? 32U : 0U}};
  for (const p4::FieldMatch& match : entry.match()) {
    const std::size_t index = IndexOf(bound.field_ids, match.field_id());
    const bool prefix = bound.ends_in_prefix && index + 1 == bound.field_ids.size();
    const auto value = GetNumber(prefix ? match.lpm().value() : match.exact().value());
    const auto length = static_cast<std::uint32_t>(match.lpm().prefix_len());
    if (index == bound.field_ids.size() || !(prefix ? match.has_lpm() : match.has_exact()) ||
        !value || *value >> 32 != 0 || length > 32) {
      return Error(ErrorCode::kCorrupt,
                   fmt::format("an entry's field {} does not fit the P4Info", match.field_id()));
    }
    decoded.key.fields.at(index) = static_cast<std::uint32_t>(*value);
    if (prefix) decoded.key.open_bits = 32 - length;
  }
  const p4::Action& action = entry.action().action();
  bool ours = action.action_id() == bound.action_id &&
              std::cmp_equal(action.params_size(), bound.param_ids.size());
  for (const p4::Action::Param& param : action.params()) {
    const std::size_t index = IndexOf(bound.param_ids, param.param_id());
    const auto value = GetNumber(param.value());
    ours = ours && value && index < bound.param_ids.size();
    if (ours) decoded.params.at(index) = *value;
  }
  if (!ours) decoded.params = SwitchEntry::kForeignAction;
  return decoded;
}

Status ReadPipelineConfig(const std::string& p4info_file, const std::string& device_config_file,
                          p4::PipelineConfig& config) {
  ARK_ASSIGN(const std::string p4info, ReadSwitchFile(p4info_file));
  ARK_TRY(ParseP4Info(p4info_file, p4info, *config.mutable_p4info()));
  ARK_ASSIGN(*config.mutable_p4_device_config(), ReadSwitchFile(device_config_file));
  const auto checksum = [](const std::string& bytes) -> std::uint64_t {
    return Crc32c(std::as_bytes(std::span(bytes)));
  };
  config.mutable_cookie()->set_cookie(checksum(p4info) << 32 | checksum(config.p4_device_config()));
  return {};
}

}  // namespace ark
