#include "rdma/setting.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <array>
#include <cerrno>

#include "base/fd.h"
#include "proto/dialer.h"
#include "rdma/network.h"

namespace ark {
namespace {

constexpr std::string_view kHead = "ark-rdma 1\ninterface ";

}  // namespace

std::string EncodeRdmaSetting(const RdmaSetting& setting) {
  return fmt::format("{}{}\nfallback {}\n", kHead, setting.interface,
                     setting.fallback ? "on" : "off");
}

Result<RdmaSetting> DecodeRdmaSetting(std::string_view text) {
  if (text.starts_with(kHead)) {
    const std::string_view rest = text.substr(kHead.size());
    RdmaSetting setting{std::string(rest.substr(0, rest.find('\n'))), !rest.ends_with("off\n")};
    if (!setting.interface.empty() && EncodeRdmaSetting(setting) == text) return setting;
  }
  return Error(ErrorCode::kInvalid,
               "rdma.conf is damaged or of another version; run 'ark rdma enable' again");
}

Result<std::optional<RdmaSetting>> ReadRdmaSetting(const std::string& ark_dir) {
  const Fd file(open(RdmaSettingPath(ark_dir).c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid() && errno == ENOENT) return std::optional<RdmaSetting>();
  std::array<char, 256> text{};
  const ssize_t length = file.valid() ? read(file.get(), text.data(), text.size()) : -1;
  if (length < 0) return Error::FromErrno(errno, "cannot read " + RdmaSettingPath(ark_dir));
  ARK_ASSIGN(RdmaSetting setting,
             DecodeRdmaSetting({text.data(), static_cast<std::size_t>(length)}));
  return std::optional(std::move(setting));
}

std::shared_ptr<RdmaAccess> OpenRdma(Reactor& reactor, const std::string& ark_dir) {
  const Result<std::optional<RdmaSetting>> read = ReadRdmaSetting(ark_dir);
  auto access = std::make_shared<RdmaAccess>();
  if (!read) {
    access->network = MakeFailingNetwork(reactor, read.error());
  } else if (const std::optional<RdmaSetting>& setting = *read) {
    access->network = MakeRdmaNetwork(reactor, setting->interface);
    access->fallback = setting->fallback;
  } else {
    return nullptr;
  }
  std::array<char, 65> host{};
  gethostname(host.data(), host.size() - 1);
  access->caller = fmt::format("{} on {}", program_invocation_short_name, host.data());
  return access;
}

}  // namespace ark
