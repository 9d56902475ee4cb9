#pragma once

#include <vector>

#include "restore/copy.h"

namespace ark {

// Reads zeros in place of the blocks that are damaged beyond repair, and lists those.
class SalvagingSource final : public CopySource {
 public:
  explicit SalvagingSource(CopySource& damaged) : damaged_(damaged) {}

  std::uint64_t size() const override { return damaged_.size(); }
  Task<Result<std::vector<Extent>>> Map(ByteRange range) override;
  Task<Status> Read(std::uint64_t offset, MutableBytes into) override;

  // Ascending, with neighbours merged.
  std::vector<ByteRange> Lost() const;

 private:
  CopySource& damaged_;
  std::vector<ByteRange> lost_;
};

}  // namespace ark
