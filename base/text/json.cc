#include "base/text/json.h"

#include <nlohmann/json.hpp>

namespace ark {

using Tree = nlohmann::ordered_json;

struct Json::Value {
  Tree tree;
};

Json::Json() : value_(std::make_unique<Value>()) {}
Json::Json(bool value) : Json() { value_->tree = value; }
Json::Json(double value) : Json() { value_->tree = value; }
Json::Json(std::int64_t value) : Json() { value_->tree = value; }
Json::Json(std::uint64_t value) : Json() { value_->tree = value; }
Json::Json(std::string_view value) : Json() { value_->tree = std::string(value); }
// Only a long double holds today's count of nanoseconds exactly.
Json::Json(Duration value)
    : Json(static_cast<double>(static_cast<long double>(value.count()) / std::nano::den)) {}

Json::Json(const Json& other) : value_(std::make_unique<Value>(*other.value_)) {}
Json& Json::operator=(const Json& other) {
  if (this != &other) *value_ = *other.value_;
  return *this;
}
Json::~Json() = default;

Json Json::Array() {
  Json array;
  array.value_->tree = Tree::array();
  return array;
}

Json Json::Object(std::initializer_list<std::pair<std::string_view, Json>> members) {
  Json object;
  object.value_->tree = Tree::object();
  for (const auto& [key, value] : members) object.Set(key, value);
  return object;
}

void Json::Push(const Json& element) {
  ARK_CHECK(value_->tree.is_array());
  value_->tree.push_back(element.value_->tree);
}

void Json::Set(std::string_view key, const Json& value) {
  ARK_CHECK(value_->tree.is_object());
  value_->tree[std::string(key)] = value.value_->tree;
}

std::string Json::Dump() const {
  return value_->tree.dump(2, ' ', false, Tree::error_handler_t::replace);
}

Result<Json> Json::Parse(std::string_view text) {
  Json parsed;
  parsed.value_->tree = Tree::parse(text, nullptr, false);
  if (parsed.value_->tree.is_discarded()) return Error(ErrorCode::kInvalid, "it is not valid JSON");
  return parsed;
}

Status Json::ParseEach(std::string_view text, const std::function<void(const Json&)>& visit) {
  const auto keep = [&visit](int depth, Tree::parse_event_t event, Tree& parsed) {
    if (depth != 1 || event != Tree::parse_event_t::object_end) return true;
    Json element;
    element.value_->tree = parsed;
    visit(element);
    return false;
  };
  if (!Tree::parse(text, keep, false).is_array()) {
    return Error(ErrorCode::kInvalid, "it is not a JSON array");
  }
  return {};
}

Json Json::operator[](std::string_view key) const {
  Json member;
  const Tree& tree = value_->tree;
  if (const auto found = tree.find(std::string(key)); found != tree.end()) {
    member.value_->tree = *found;
  }
  return member;
}

std::vector<Json> Json::Elements() const {
  std::vector<Json> elements;
  if (!value_->tree.is_array()) return elements;
  for (const Tree& element : value_->tree) elements.emplace_back().value_->tree = element;
  return elements;
}

std::optional<std::string> Json::AsString() const {
  if (!value_->tree.is_string()) return std::nullopt;
  return value_->tree.get<std::string>();
}

std::optional<std::uint64_t> Json::AsUnsigned() const {
  if (!value_->tree.is_number_unsigned()) return std::nullopt;
  return value_->tree.get<std::uint64_t>();
}

bool Json::IsTrue() const { return value_->tree.is_boolean() && value_->tree.get<bool>(); }

}  // namespace ark
