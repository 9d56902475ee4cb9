#include "proto/agent/meter.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>

namespace ark {
namespace {

// 256 PiB, which no volume transfers. All of a histogram's buckets together still fit 63 bits.
constexpr std::uint64_t kCountMax = std::uint64_t{1} << 58;

void Advance(const std::atomic<std::uint64_t>& shared, std::uint64_t& seen, std::uint64_t& total) {
  const std::uint64_t now = std::clamp(shared.load(std::memory_order_relaxed), seen, kCountMax);
  total = std::min(total + (now - seen), kCountMax);
  seen = now;
}

}  // namespace

void UnmapMeter::operator()(MeterPage* page) const { munmap(page, MeterPage::kBytes); }

Result<Fd> CreateMeter() {
  Fd file(memfd_create("ark-meter", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const MeterPage page;
  if (!file.valid() || ftruncate(file.get(), MeterPage::kBytes) != 0 ||
      pwrite(file.get(), &page, sizeof page, 0) < 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return Error::FromErrno(errno, "creating a meter");
  }
  return file;
}

Result<MeterMapping> MapMeter(const Fd& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) return Error::FromErrno(errno, "inspecting a meter");
  if (static_cast<std::size_t>(status.st_size) < MeterPage::kBytes) {
    return Error(ErrorCode::kInvalid, "the meter is too short");
  }
  void* memory =
      mmap(nullptr, MeterPage::kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return Error::FromErrno(errno, "mapping a meter");
  MeterMapping page(static_cast<MeterPage*>(memory));
  if (page->magic != MeterPage::kMagic) {
    return Error(ErrorCode::kInvalid, "the meter has the wrong magic number");
  }
  if (page->version != MeterPage::kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("the meter has version {}, and this libark knows only {}",
                             page->version, MeterPage::kVersion));
  }
  return page;
}

void MeterReader::Follow(MeterMapping page) {
  Collect();
  page_ = std::move(page);
  seen_ = {};
  if (page_) ever_followed_ = true;
}

void MeterReader::Collect() {
  if (!page_) return;
  for (std::size_t kind = 0; kind < kIoKinds; ++kind) {
    const auto& shared = page_->finished[kind];
    auto& seen = seen_[kind];
    auto& total = totals_[kind];
    for (std::size_t bucket = 0; bucket < kLatencyBuckets; ++bucket) {
      Advance(shared.requests[bucket], seen.requests[bucket], total.requests[bucket]);
    }
    Advance(shared.microseconds, seen.microseconds, total.microseconds);
    Advance(shared.bytes, seen.bytes, total.bytes);
    Advance(shared.failures, seen.failures, total.failures);
  }
}

MeterReader::Reading MeterReader::Read(BootTime now) {
  Collect();
  Reading reading{.totals = totals_};
  if (!page_) return reading;
  reading.pending = std::min(page_->pending.load(std::memory_order_relaxed), kCountMax);
  const BootTime since{Duration(page_->oldest_since_ns.load(std::memory_order_relaxed))};
  if (since > BootTime() && since < now) reading.longest_wait = now - since;
  return reading;
}

}  // namespace ark
