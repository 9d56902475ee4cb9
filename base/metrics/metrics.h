#pragma once

// A daemon's Prometheus metrics. Nothing is kept up to date for their sake: a scrape asks each
// source for its figures, so they cost nothing in between. libark links none of this.

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/result.h"

namespace ark {

using MetricLabels = std::vector<std::pair<std::string, std::string>>;

// One scrape in the making. Sources may give a metric many times, with different labels.
class Scrape {
 public:
  struct Bucket {
    double upper_bound = 0;   // The last is infinity.
    std::uint64_t count = 0;  // Of this bucket alone.
  };

  template <typename Number>
  void Gauge(const char* name, const char* help, Number value, const MetricLabels& labels = {}) {
    AddGauge(name, help, AsDouble(value), labels);
  }
  template <typename Number>
  void Counter(const char* name, const char* help, Number value, const MetricLabels& labels = {}) {
    AddCounter(name, help, AsDouble(value), labels);
  }
  virtual void Histogram(const char* name, const char* help, std::span<const Bucket> buckets,
                         double sum, const MetricLabels& labels) = 0;

 protected:
  ~Scrape() = default;
  virtual void AddGauge(const char* name, const char* help, double value,
                        const MetricLabels& labels) = 0;
  virtual void AddCounter(const char* name, const char* help, double value,
                          const MetricLabels& labels) = 0;

 private:
  // Durations become seconds.
  template <typename Number>
  static double AsDouble(Number value) {
    if constexpr (requires { value.count(); }) {
      return std::chrono::duration<double>(value).count();
    } else {
      return static_cast<double>(value);
    }
  }
};

// Takes part in every scrape for as long as it exists. `collect` runs on a thread of the server,
// one scrape at a time, and may block. Making or destroying a source waits for that scrape.
class MetricsSource {
 public:
  explicit MetricsSource(std::function<void(Scrape&)> collect);
  MetricsSource(const MetricsSource&) = delete;
  MetricsSource& operator=(const MetricsSource&) = delete;
  ~MetricsSource();

  void Collect(Scrape& scrape) const { collect_(scrape); }

 private:
  std::function<void(Scrape&)> collect_;
};

struct MetricsOptions {
  std::string listen{};  // A numeric HOST:PORT, where port 0 picks one. Empty serves nothing.
  // If not empty, a file that gets the address, in the form of Prometheus's file_sd_configs.
  std::string target_file{};
};

// Serves /metrics until the process ends, with the process's own figures. Call it once. `program`
// is such as "ark-chunk", and `name` becomes the target's `instance`.
Status ServeMetrics(const MetricsOptions& options, const std::string& program,
                    const std::string& name);

}  // namespace ark
