#pragma once

// Translates entries to and from P4Runtime, by the ids that a program's P4Info gives to the names
// in switch-ctl/p4/pipeline.p4. A program may have further tables, which are left alone.

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "base/result.h"
#include "switch-ctl/runtime/entries.h"

namespace ark {

namespace p4 {
class P4Info;
class PipelineConfig;
class TableEntry;
}  // namespace p4

class SwitchProgram {
 public:
  // kUnsupported, naming what is missing or different, if the program is not of our kind.
  static Result<SwitchProgram> Bind(const p4::P4Info& info);

  const TableSizes& sizes() const { return sizes_; }
  std::uint32_t IdOf(SwitchTable table) const { return At(table).id; }
  void Encode(SwitchTable table, const SwitchUpdate& update, p4::TableEntry& into) const;
  // kCorrupt if the key does not fit the P4Info.
  Result<SwitchEntry> Decode(SwitchTable table, const p4::TableEntry& entry) const;

 private:
  struct Table {
    std::uint32_t id = 0;
    std::uint32_t action_id = 0;
    std::vector<std::uint32_t> field_ids;
    std::vector<std::uint32_t> param_ids;
    bool ends_in_prefix = false;
  };
  static Result<Table> BindTable(const p4::P4Info& info, SwitchTable which, std::uint64_t& size);
  const Table& At(SwitchTable table) const { return tables_.at(static_cast<std::size_t>(table)); }

  std::array<Table, kSwitchTables> tables_;
  TableSizes sizes_{};
};

// Reads the compiler's outputs. The P4Info is protobuf, as text or binary. The cookie is a checksum
// of both files, by which a switch that already runs them is recognised.
Status ReadPipelineConfig(const std::string& p4info_file, const std::string& device_config_file,
                          p4::PipelineConfig& config);

}  // namespace ark
