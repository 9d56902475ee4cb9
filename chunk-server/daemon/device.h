#pragma once

#include <optional>
#include <string>

#include "base/uring/device_file.h"
#include "chunk-server/daemon/label.h"

namespace ark {

struct DeviceOptions {
  std::string path{};
  std::optional<std::uint64_t> create_bytes{};  // Used only if there is no such file.
  bool prefill = false;                         // A file that is created is filled with zeros.
  std::optional<std::uint32_t> threads{};       // By default the label's, or one.
  bool force = false;                           // Erase what is not an Ark device.
};

// A labelled device that no other ark-chunk can claim while this exists. Its methods block.
class Device {
 public:
  // Labels a blank device, and refuses one that holds anything else without changing it.
  static Result<Device> Claim(const DeviceOptions& options);

  const DeviceFile& file() const { return file_; }
  const Label& label() const { return label_; }
  // Durably, in both places.
  Status Relabel(Label label);
  // Makes it a new device, whose shares are still to be formatted.
  Status Erase(std::uint32_t threads);

 private:
  explicit Device(DeviceFile file) : file_(std::move(file)) {}
  Status ReadLabel();
  Status CheckBlank() const;

  DeviceFile file_;
  Label label_;
};

}  // namespace ark
