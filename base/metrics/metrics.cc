#include "base/metrics/metrics.h"

#include <fmt/core.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "base/epoll_reactor.h"
#include "base/log.h"
#include "base/metrics/process.h"
#include "base/metrics/tls_port.h"
#include "base/tcp.h"
#include "base/text/json.h"

namespace ark {
namespace {

class Families final : public Scrape {
 public:
  void Histogram(const char* name, const char* help, std::span<const Bucket> buckets, double sum,
                 const MetricLabels& labels) override {
    auto& histogram = Add(name, help, prometheus::MetricType::Histogram, labels).histogram;
    histogram.sample_sum = sum;
    for (const Bucket& bucket : buckets) {
      histogram.sample_count += bucket.count;
      histogram.bucket.push_back({histogram.sample_count, bucket.upper_bound});
    }
  }

  std::vector<prometheus::MetricFamily> Take() {
    std::vector<prometheus::MetricFamily> list;
    list.reserve(families_.size());
    for (auto& [name, family] : families_) list.push_back(std::move(family));
    return list;
  }

 private:
  void AddGauge(const char* name, const char* help, double value,
                const MetricLabels& labels) override {
    Add(name, help, prometheus::MetricType::Gauge, labels).gauge.value = value;
  }
  void AddCounter(const char* name, const char* help, double value,
                  const MetricLabels& labels) override {
    Add(name, help, prometheus::MetricType::Counter, labels).counter.value = value;
  }

  prometheus::ClientMetric& Add(const char* name, const char* help, prometheus::MetricType type,
                                const MetricLabels& labels) {
    prometheus::MetricFamily& family = families_[name];
    if (family.metric.empty()) family = {name, help, type};
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    for (const auto& [key, value] : labels) metric.label.push_back({key, AsUtf8(value)});
    return metric;
  }

  // Operators name devices and hosts, and one byte that is not UTF-8 would fail the whole scrape.
  static std::string AsUtf8(const std::string& text) {
    if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) return text;
    return Json::Parse(Json(text).Dump()).value_or(Json()).AsString().value_or("");
  }

  std::map<std::string_view, prometheus::MetricFamily> families_;
};

struct Sources final : prometheus::Collectable {
  std::vector<prometheus::MetricFamily> Collect() const override {
    Families families;
    const std::scoped_lock lock(mutex);
    for (const MetricsSource* source : all) source->Collect(families);
    return families.Take();
  }

  mutable std::mutex mutex;
  std::vector<const MetricsSource*> all;
};

struct Server {
  std::shared_ptr<Sources> sources = std::make_shared<Sources>();
  std::optional<MetricsSource> process;
  std::optional<prometheus::Exposer> exposer;
};

// Never destroyed: a scrape may be running while the process exits.
Server& TheServer() {
  static auto& server = *new Server();
  return server;
}

// The HTTP server would not say why it cannot listen, and takes a bare port for every interface.
Status CheckAddress(const std::string& address) {
  ARK_ASSIGN(const auto reactor, EpollReactor::Create());
  ARK_TRY(TcpNetwork(*reactor).Listen(address, [](std::unique_ptr<Stream> /*stream*/) {}));
  return {};
}

// The address is numeric.
bool OnLoopback(const std::string& address) {
  return address.starts_with("127.") || address.starts_with("[::1]:");
}

// Returns the address, with the port that was chosen.
Result<std::string> Listen(Server& server, const std::string& address) {
  ARK_TRY(CheckAddress(address));
  if (!OnLoopback(address)) {
    return ServeOverTls(address, [&server] {
      return prometheus::TextSerializer().Serialize(server.sources->Collect());
    });
  }
  try {
    // Two threads, so that a pair of Prometheus servers need not wait for each other's transfers.
    server.exposer.emplace(std::vector<std::string>{"listening_ports", address, "num_threads", "2",
                                                    "request_timeout_ms", "5000"});
  } catch (const std::exception& refusal) {
    return Error(ErrorCode::kInvalid, fmt::format("listening on {}: {}", address, refusal.what()));
  }
  server.exposer->RegisterCollectable(server.sources);
  return fmt::format("{}:{}", address.substr(0, address.rfind(':')),
                     server.exposer->GetListeningPorts().at(0));
}

// Prometheus watches the file, and so must never see half of it.
Status WriteTarget(const std::string& path, const std::string& address, const std::string& name) {
  Json groups = Json::Array();
  groups.Push(Json::Object(
      {{"targets", std::vector{address}}, {"labels", Json::Object({{"instance", name}})}}));
  const std::string draft = path + ".new";
  std::ofstream file(draft);
  file << groups.Dump() << "\n";
  file.close();
  if (file && std::rename(draft.c_str(), path.c_str()) == 0) return {};
  const int number = errno;
  (void)std::remove(draft.c_str());
  return Error::FromErrno(number, "writing " + path);
}

}  // namespace

MetricsSource::MetricsSource(std::function<void(Scrape&)> collect) : collect_(std::move(collect)) {
  Sources& sources = *TheServer().sources;
  const std::scoped_lock lock(sources.mutex);
  sources.all.push_back(this);
}

MetricsSource::~MetricsSource() {
  Sources& sources = *TheServer().sources;
  const std::scoped_lock lock(sources.mutex);
  std::erase(sources.all, this);
}

Status ServeMetrics(const MetricsOptions& options, const std::string& program,
                    const std::string& name) {
  if (options.listen.empty()) {
    if (options.target_file.empty()) return {};
    return Error(ErrorCode::kInvalid, "metrics-target-file needs metrics-listen");
  }
  Server& server = TheServer();
  server.process.emplace([program, started = SystemClock().WallNow()](Scrape& scrape) {
    scrape.Gauge("ark_build_info", "Always 1; the labels name the program and its version.", 1,
                 {{"daemon", program}, {"version", ARK_VERSION}});
    scrape.Gauge("process_start_time_seconds", "When the process started, in Unix time.",
                 started.time_since_epoch());
    CollectProcess(scrape);
  });
  const Result<std::string> address = Listen(server, options.listen);
  if (!address) return address.error().While("cannot serve metrics");
  Log(LogLevel::kInfo, "metrics are at {}://{}/metrics", OnLoopback(*address) ? "http" : "https",
      *address);
  if (options.target_file.empty()) return {};
  // A full disk must not keep a daemon from starting.
  if (const Status written = WriteTarget(options.target_file, *address, name); !written) {
    Log(LogLevel::kWarning, "Prometheus may not find the metrics: {}", written.error().message());
  }
  return {};
}

}  // namespace ark
