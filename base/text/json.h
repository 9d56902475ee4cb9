#pragma once

// JSON without nlohmann-json's header, which is slow to compile: json.cc alone includes it.

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/result.h"

namespace ark {

// A value. Objects keep the order of their keys.
class Json {
 public:
  Json();  // null
  Json(bool value);
  Json(double value);
  Json(std::int64_t value);
  Json(std::uint64_t value);
  Json(int value) : Json(std::int64_t{value}) {}
  Json(unsigned value) : Json(std::uint64_t{value}) {}
  Json(std::string_view value);
  Json(const std::string& value) : Json(std::string_view(value)) {}
  Json(const char* value) : Json(std::string_view(value)) {}
  // Seconds, and Unix seconds. Whole microseconds survive a reader that uses doubles.
  Json(Duration value);
  Json(WallTime value) : Json(value.time_since_epoch()) {}
  template <typename T>
  Json(const std::optional<T>& value) : Json(value ? Json(*value) : Json()) {}
  template <typename T>
  Json(const std::vector<T>& values) : Json(Array()) {
    for (const T& value : values) Push(value);
  }
  static Json Array();
  static Json Object(std::initializer_list<std::pair<std::string_view, Json>> members = {});

  Json(const Json& other);
  Json& operator=(const Json& other);
  ~Json();

  // They require an array, and an object.
  void Push(const Json& element);
  void Set(std::string_view key, const Json& value);
  // Indented. Bytes that are not UTF-8 are replaced.
  std::string Dump() const;

  // kInvalid if the text is malformed.
  static Result<Json> Parse(std::string_view text);
  // Visits the objects of an array that may be too long to hold parsed.
  static Status ParseEach(std::string_view text, const std::function<void(const Json&)>& visit);

  // Reading never fails: what is missing or of another type is null, empty or nothing.
  Json operator[](std::string_view key) const;
  std::vector<Json> Elements() const;
  std::optional<std::string> AsString() const;
  std::optional<std::uint64_t> AsUnsigned() const;
  bool IsTrue() const;

 private:
  struct Value;
  std::unique_ptr<Value> value_;
};

}  // namespace ark
