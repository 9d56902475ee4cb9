#include "chunk-server/engine/record.h"

#include <algorithm>

#include "base/codec.h"
#include "base/copy.h"
#include "chunk-server/engine/engine.h"

namespace ark::engine {
namespace {

// Dense and zeroed pages need no masks.
enum class MaskForm : std::uint8_t { kNone = 0, kAll = 1, kListed = 2 };

struct PageHeader {
  std::uint16_t number;
  MaskForm data;
  MaskForm zero;
};

MaskForm FormOf(Mask mask) {
  if (mask == 0) return MaskForm::kNone;
  return mask == ~Mask{0} ? MaskForm::kAll : MaskForm::kListed;
}

Mask GetMask(Decoder& decoder, MaskForm form) {
  decoder.Require(form <= MaskForm::kListed);
  if (form == MaskForm::kListed) return decoder.Get<Mask>();
  return form == MaskForm::kAll ? ~Mask{0} : 0;
}

}  // namespace

Mask MaskOf(std::uint32_t page, std::uint32_t first_block, std::uint32_t end_block) {
  const std::uint32_t base = page * kPageBlocks;
  const std::uint32_t low = std::max(first_block, base);
  const std::uint32_t high = std::min(end_block, base + kPageBlocks);
  if (low >= high) return 0;
  return ~Mask{0} >> (kPageBlocks - (high - low)) << (low - base);
}

std::size_t EncodedPageBytes(Mask data, Mask zero) {
  std::size_t bytes = sizeof(PageHeader) + CountOf(data) * sizeof(Entry);
  if (FormOf(data) == MaskForm::kListed) bytes += sizeof(Mask);
  if (FormOf(zero) == MaskForm::kListed) bytes += sizeof(Mask);
  return bytes;
}

std::size_t Record::EncodedBytes() const {
  std::size_t bytes = sizeof(RecordHeader);
  for (const PageView& page : pages) bytes += EncodedPageBytes(page.data, page.zero);
  return bytes;
}

void Record::EncodeTo(std::byte* out) const {
  const auto put = [&out](Bytes bytes) { out = CopyBytes(bytes, out); };
  RecordHeader counted = header;
  counted.page_count = static_cast<std::uint16_t>(pages.size());
  put(BytesOf(counted));
  for (const PageView& page : pages) {
    const PageHeader forms{static_cast<std::uint16_t>(page.number), FormOf(page.data),
                           FormOf(page.zero)};
    put(BytesOf(forms));
    if (forms.data == MaskForm::kListed) put(BytesOf(page.data));
    if (forms.zero == MaskForm::kListed) put(BytesOf(page.zero));
    put(std::as_bytes(page.entries()));
  }
}

bool Record::DecodeFrom(Bytes& rest) {
  Decoder decoder(rest);
  header = decoder.Get<RecordHeader>();
  decoder.Require(header.kind >= RecordKind::kWrite && header.kind <= RecordKind::kRemove);
  decoder.Require(std::uint32_t{header.first_block} + header.block_count <= kShardBlocksMax);
  pages.clear();
  while (decoder.ok() && pages.size() < header.page_count) {
    const auto forms = decoder.Get<PageHeader>();
    PageView& page = pages.emplace_back();
    page.number = forms.number;
    page.data = GetMask(decoder, forms.data);
    page.zero = GetMask(decoder, forms.zero);
    const Bytes entries = decoder.GetBytes(CountOf(page.data) * sizeof(Entry));
    page.first_entry = reinterpret_cast<const Entry*>(entries.data());
    decoder.Require(page.number < kShardBlocksMax / kPageBlocks && (page.data & page.zero) == 0);
  }
  ForEachChange([&decoder](const PageView& page, Mask changed) {
    decoder.Require(((page.data | page.zero) & ~changed) == 0);
  });
  rest = rest.last(decoder.remaining());
  return decoder.ok();
}

}  // namespace ark::engine
