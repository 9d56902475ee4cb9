// A Reconciler on a pipe, for the tests and the benchmark. Its argument is SwitchOptions as JSON.
// Each line of input is a request, and gets a line in answer; tests/system/fabric/client.py has the
// other end.

#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>

#include "switch-ctl/runtime/reconciler.h"

namespace ark {
namespace {

using Json = nlohmann::json;

PacketFlow ToFlow(const Json& row) { return {row[0], row[1], row[2], row[3], row[4]}; }

SwitchTables ToTables(const Json& json) {
  SwitchTables tables;
  for (const Json& row : json["next_hops"]) tables.next_hops[row[0]] = {row[1], row[2], row[3]};
  for (const Json& row : json["routes"]) tables.routes[{row[0], row[1]}] = row[2];
  for (const Json& row : json["groups"]) row[1].get_to(tables.groups[row[0]]);
  for (const Json& row : json["vips"]) {
    tables.vips[row[0]] = {row[1], {row[2], row[3], row[4], row[5]}};
  }
  for (const Json& each : json["services"]) {
    SwitchTables::Service& service = tables.services[each["id"]];
    for (const Json& row : each["flows"]) service.flows[ToFlow(row)] = row[5];
    for (const Json& row : each["sources"]) service.sources[{row[0], {row[1], row[2]}}] = row[3];
    for (const Json& row : each["destinations"]) {
      service.destinations[{row[0], {row[1], row[2]}}] = row[3];
    }
    for (const Json& row : each["tenants"]) service.tenants[row[0]] = row[1];
    if (const Json& row = each["share"]; !row.is_null()) service.share = {{row[0], row[1]}};
    each["shards"].get_to(service.shards);
  }
  return tables;
}

Result<Json> Reconcile(Reconciler& reconciler, const SwitchTables& tables, bool audit) {
  const auto began = std::chrono::steady_clock::now();
  ARK_ASSIGN(const ReconcileReport report, reconciler.Reconcile(tables, audit));
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
  return Json{{"inserted", report.inserted},
              {"modified", report.modified},
              {"deleted", report.deleted},
              {"updates", report.updates()},
              {"writes", report.writes},
              {"drifted", report.drifted},
              {"loaded_program", report.loaded_program},
              {"other_program", report.other_program},
              {"seconds", took.count()}};
}

Result<Json> Answer(Reconciler& reconciler, const Json& request) {
  const std::string verb = request["verb"];
  if (verb == "primary") return Json(reconciler.primary());
  if (verb == "sizes") return Json(reconciler.sizes());
  if (verb == "take_over") {
    ARK_TRY(reconciler.TakeOver());
    return Json(true);
  }
  if (verb == "counters") {
    ARK_ASSIGN(const SwitchCounters counters, reconciler.ReadCounters());
    Json rows = Json::array();
    for (const auto& [id, count] : counters.vips) rows.push_back({id, count.packets, count.bytes});
    for (const auto& [id, count] : counters.next_hops) {
      rows.push_back({id, count.packets, count.bytes});
    }
    return rows;
  }
  const SwitchTables tables = ToTables(request["tables"]);
  if (verb == "holds") {
    ARK_ASSIGN(const bool holds, reconciler.Holds(tables));
    return Json(holds);
  }
  if (verb == "steer") {
    Json hops = Json::array();
    for (const Json& row : request["flows"]) {
      hops.push_back(Steer(tables, request["vip"], ToFlow(row), row[5]).value().next_hop);
    }
    return hops;
  }
  return Reconcile(reconciler, tables, request["audit"]);
}

SwitchOptions ToOptions(const Json& json) {
  SwitchOptions options;
  const auto take = [&json](const char* key, auto& into) { into = json.value(key, into); };
  take("address", options.address);
  take("device_id", options.device_id);
  take("ca_file", options.ca_file);
  take("certificate_file", options.certificate_file);
  take("key_file", options.key_file);
  take("server_name", options.server_name);
  take("p4info_file", options.p4info_file);
  take("device_config_file", options.device_config_file);
  take("replace_program", options.replace_program);
  take("batch_updates", options.batch_updates);
  options.call_limit = std::chrono::milliseconds(json.value("call_limit_ms", 120'000));
  return options;
}

}  // namespace
}  // namespace ark

int main(int count, char** arguments) {
  using ark::Json;
  ARK_CHECK(count == 2);
  const auto reconciler = ark::Reconciler::Create(ark::ToOptions(Json::parse(arguments[1])));
  for (std::string line; std::getline(std::cin, line);) {
    const ark::Result<Json> answer =
        reconciler ? ark::Answer(**reconciler, Json::parse(line)) : reconciler.error();
    std::cout << (answer ? Json{{"value", *answer}} : Json{{"error", answer.error().message()}})
              << std::endl;
  }
}
