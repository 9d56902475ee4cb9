// ark node and device

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <map>

#include "base/text/quantities.h"
#include "cli/command.h"
#include "cli/local/membership.h"
#include "cli/terminal.h"
#include "proto/control/admin_client.h"

namespace ark {
namespace {

using Action = v1::ChangeDeviceRequest;

Result<v1::Topology> GetTopology(const Invocation& call) {
  return ManagerClient(call.ark_dir()).Call(manager_rpc::kGetTopology, {});
}

Result<std::string> GivenPath(Invocation& call) {
  if (call.Text("PATH").empty()) return call.WrongUsage("PATH is empty");
  std::error_code ignored;
  return (std::filesystem::absolute(call.Text("PATH"), ignored) / "")
      .lexically_normal()
      .parent_path()
      .string();
}

Status ListNodes(Invocation& call) {
  struct Node {
    std::string rack;
    std::string agent = "none";
    std::uint64_t devices = 0;
    std::uint64_t used = 0;
    std::uint64_t capacity = 0;
  };
  std::map<std::string, Node> nodes;
  ARK_ASSIGN(const v1::Topology topology, GetTopology(call));
  for (const v1::DeviceInfo& device : topology.devices()) {
    if (device.record().removed()) continue;
    Node& node = nodes[device.record().host()];
    node.rack = device.record().rack();
    ++node.devices;
    node.used += device.used_bytes();
    node.capacity += device.capacity_bytes();
  }
  ARK_ASSIGN(const v1::ClusterStatus status,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kGetStatus, {}));
  for (const v1::MemberStatus& member : status.members()) {
    if (member.role() == "agent") nodes[member.name()].agent = member.state();
  }
  Json json = Json::Array();
  Table table{{"NAME", "RACK", "AGENT", "DEVICES", "USED", "CAPACITY"}};
  for (const auto& [name, node] : nodes) {
    const bool resting = std::ranges::count(topology.maintenance(), name) > 0;
    json.Push(Json::Object({{"name", name},
                            {"rack", node.rack},
                            {"maintenance", resting},
                            {"agent", node.agent},
                            {"devices", node.devices},
                            {"used", node.used},
                            {"capacity", node.capacity}}));
    table.push_back({resting ? name + " (maintenance)" : name, node.rack, node.agent,
                     std::to_string(node.devices), FormatSize(node.used),
                     FormatSize(node.capacity)});
  }
  call.Report(json, FormatListing(table));
  return {};
}

Status RemoveNode(Invocation& call) {
  v1::RemoveNodeRequest request;
  request.set_host(call.Text("NODE"));
  ARK_TRY(call.Confirm(fmt::format("the devices of node {} can never rejoin once it is removed",
                                   Quote(request.host()))));
  ARK_ASSIGN(const v1::RemoveNodeResponse removed,
             ManagerClient(call.ark_dir()).Call(manager_rpc::kRemoveNode, request));
  call.Report(
      Json::Object({{"name", request.host()}, {"devices", removed.devices()}}),
      fmt::format("Removed node {} and its {} devices.", request.host(), removed.devices()));
  Note(fmt::format("Its credentials stay valid until 'ark credential revoke {}'.", request.host()));
  return {};
}

Json Describe(const v1::DeviceRecord& device) {
  return Json::Object({{"id", device.id()},
                       {"name", device.name()},
                       {"host", device.host()},
                       {"rack", device.rack()},
                       {"path", device.path()}});
}

Status ListDevices(Invocation& call) {
  ARK_ASSIGN(const v1::Topology topology, GetTopology(call));
  Json json = Json::Array();
  Table table{{"ID", "NAME", "HOST", "STATE", "USED", "CAPACITY", "GROUPS", "PATH"}};
  for (const v1::DeviceInfo& device : topology.devices()) {
    const v1::DeviceRecord& record = device.record();
    if (record.removed()) continue;
    Json entry = Describe(record);
    entry.Set("state", device.state());
    entry.Set("used", device.used_bytes());
    entry.Set("capacity", device.capacity_bytes());
    entry.Set("groups", device.groups());
    json.Push(entry);
    table.push_back({std::to_string(record.id()), record.name(), record.host(), device.state(),
                     FormatSize(device.used_bytes()), FormatSize(device.capacity_bytes()),
                     std::to_string(device.groups()), record.path()});
  }
  call.Report(json, FormatListing(table));
  return {};
}

Result<AddedDevice> GivenDevice(Invocation& call) {
  AddedDevice device;
  ARK_ASSIGN(device.path, GivenPath(call));
  ARK_ASSIGN(device.threads, call.Number("--threads", 1, kLocalDaemonsOfRoleMax));
  if (call.Has("--size")) {
    ARK_ASSIGN(device.create_bytes, call.Size("--size"));
  } else if (access(device.path.c_str(), F_OK) != 0) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("{} does not exist; add --size to make a file there", device.path));
  }
  return device;
}

Status StartDevice(const Invocation& call, const AddedDevice& device) {
  ARK_ASSIGN(const std::string name,
             AddDaemon(call.ark_dir(), [&](Layout& layout) { layout.devices.push_back(device); }));
  call.Report(Json::Object({{"name", name}, {"path", device.path}}),
              fmt::format("Added {} on {}. 'ark rebalance status' shows the data moving.", name,
                          device.path));
  return {};
}

Status AddDevice(Invocation& call) {
  ARK_ASSIGN(const AddedDevice device, GivenDevice(call));
  return StartDevice(call, device);
}

Result<v1::DeviceRecord> ChangeDevice(const Invocation& call, Action::Action action) {
  v1::ChangeDeviceRequest request;
  request.set_device(call.Text("DEVICE"));
  request.set_action(action);
  return ManagerClient(call.ark_dir()).Call(manager_rpc::kChangeDevice, request);
}

Status DrainDevice(Invocation& call) {
  ARK_ASSIGN(const v1::DeviceRecord device, ChangeDevice(call, Action::DRAIN));
  call.Report(Describe(device),
              fmt::format("Draining {}. After 'ark wait', run 'ark device rm {}'.", device.path(),
                          device.id()));
  return {};
}

Status UndrainDevice(Invocation& call) {
  ARK_ASSIGN(const v1::DeviceRecord device, ChangeDevice(call, Action::UNDRAIN));
  call.Report(Describe(device), fmt::format("{} takes data again.", device.path()));
  return {};
}

// The device's chunk server, if it is one of this folder's.
Result<std::optional<Daemon>> LocalServer(const Invocation& call, const std::string& name) {
  ARK_ASSIGN(const std::optional<Layout> layout, LoadLayout(call.ark_dir()));
  if (!layout) return std::optional<Daemon>();
  for (const Daemon& daemon : DaemonsOf(call.ark_dir(), *layout)) {
    if (daemon.role == "chunk" && daemon.name == name) return std::optional(daemon);
  }
  return std::optional<Daemon>();
}

Result<std::string> StateOf(const Invocation& call, const v1::DeviceRecord& device) {
  ARK_ASSIGN(const v1::Topology topology, GetTopology(call));
  const auto found =
      std::ranges::find(topology.devices(), device.id(),
                        [](const v1::DeviceInfo& info) { return info.record().id(); });
  return found == topology.devices().end() ? "out" : found->state();
}

// A new disk in the old one's slot has the old one's path, and takes over its daemon.
Status SwapInPlace(const Invocation& call, const v1::DeviceRecord& old, const Daemon& daemon) {
  const auto still_there = [&] {
    return Error(ErrorCode::kBusy, fmt::format("{} still holds device {}, which works; give "
                                               "another path, or drain it and swap the disk first",
                                               daemon.path, old.id()));
  };
  const auto works = [](const std::string& state) { return state == "up" || state == "draining"; };
  ARK_ASSIGN(const std::string before, StateOf(call, old));
  if (works(before) && daemon.Look().state == DaemonState::kRunning) return still_there();
  Daemon successor = daemon;
  if (call.Has("--force")) {
    ARK_TRY(call.Confirm(fmt::format("{} is erased unless it is a working device", daemon.path)));
    successor.arguments.emplace_back("--force");
  }
  ARK_TRY(RestartDaemon(call.ark_dir(), successor));
  ARK_ASSIGN(const std::string after, StateOf(call, old));
  if (after != "out") return still_there();
  call.Report(Json::Object({{"name", daemon.name}, {"path", daemon.path}}),
              fmt::format("{} serves the new disk. 'ark rebalance status' shows the data moving.",
                          daemon.name));
  return {};
}

Status StartSuccessor(const Invocation& call, const v1::DeviceRecord& old,
                      const AddedDevice& successor) {
  ARK_ASSIGN(const std::optional<Layout> layout, LoadLayout(call.ark_dir()));
  if (layout && HostOf(*layout) != old.host()) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("device {0} is on node {1}; run this there, or use 'ark device add' "
                             "here and 'ark device drain {0}'",
                             old.id(), Quote(old.host())));
  }
  ARK_ASSIGN(const std::optional<Daemon> daemon, LocalServer(call, old.name()));
  if (daemon && daemon->path == successor.path) return SwapInPlace(call, old, *daemon);
  ARK_TRY(StartDevice(call, successor));
  Note(fmt::format("After 'ark wait', run 'ark device rm {}'.", old.id()));
  return {};
}

Status ReplaceDevice(Invocation& call) {
  ARK_ASSIGN(const AddedDevice successor, GivenDevice(call));
  ARK_ASSIGN(const v1::DeviceRecord old, ChangeDevice(call, Action::REPLACE));
  Status started = StartSuccessor(call, old, successor);
  if (!started && !old.draining() && !ChangeDevice(call, Action::UNDRAIN)) {
    Note(fmt::format("The old device still awaits a successor; 'ark device undrain {}' ends that.",
                     old.id()));
  }
  return started;
}

Status RemoveDevice(Invocation& call) {
  const std::string& given = call.Text("DEVICE");
  ARK_TRY(call.Confirm(fmt::format("device {} can never rejoin once it is removed", Quote(given))));
  const Result<v1::DeviceRecord> device = ChangeDevice(call, Action::REMOVE);
  ARK_ASSIGN(const std::optional<Daemon> daemon,
             LocalServer(call, device ? device->name() : given));
  // It was removed from another host, which could not strike it off this one's list.
  if (device.Is(ErrorCode::kNotFound) && daemon) {
    ARK_TRY(RetireDaemon(call.ark_dir(), daemon->name, daemon->path));
    call.Report(Json::Object({{"name", daemon->name}, {"path", daemon->path}}),
                fmt::format("This host no longer starts {}.", daemon->name));
    return {};
  }
  ARK_TRY(device);
  // If it was overwritten, the daemon of that name serves its successor.
  if (daemon && !device->overwritten()) {
    ARK_TRY(RetireDaemon(call.ark_dir(), device->name(), device->path()));
  }
  call.Report(Describe(*device),
              fmt::format("Removed {}. Its contents were not erased.", device->path()));
  if (!daemon && !device->overwritten() && !device->name().empty()) {
    Note(fmt::format("If node {} is still in use, run 'ark device rm {}' there too.",
                     device->host(), device->name()));
  }
  return {};
}

const CommandFamily kFamily(Section::kOperations, [] {
  const Parameter device = Argument("DEVICE", "Its id, name or HOST:PATH");
  const Parameter path = Argument("PATH", "An empty block device or file on this host");
  const Parameter size = Option("--size", "SIZE", "Make PATH as a file of this size");
  const Parameter threads = Option("--threads", "N", "Of its chunk server").Default("1");
  return std::vector<Command>{
      {"node ls", "List the hosts", ListNodes},
      {"node rm",
       "Forget a host that is drained or lost",
       RemoveNode,
       {Argument("NODE", "Its name")}},
      {"device add", "Give the cluster a device of this host", AddDevice, {path, size, threads}},
      {"device ls", "List the devices", ListDevices},
      {"device drain", "Move a device's data to the others", DrainDevice, {device}},
      {"device undrain", "Let a device take data again", UndrainDevice, {device}},
      {"device replace",
       "Add a device of this host, and drain an old one",
       ReplaceDevice,
       {device, path, size, threads,
        Flag("--force", "Erase PATH, if it is the old device's and that cannot start")}},
      {"device rm", "Forget a device that is drained or lost", RemoveDevice, {device}}};
});

}  // namespace
}  // namespace ark
