#pragma once

// A small face for libxml2. Values go in and come out as plain text, so no name can become markup.

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/result.h"

struct _xmlNode;  // NOLINT(readability-identifier-naming): libxml2's.

namespace ark::virt {

// A handle that keeps its document alive. Copies refer to the same element.
class Element {
 public:
  using Attributes = std::initializer_list<std::pair<const char*, std::string>>;

  // The root of a document, which must be named `root`. Nothing external is ever loaded.
  static Result<Element> Parse(std::string_view text, const char* root);
  static Element New(const char* root, Attributes attributes);

  // `path` is an XPath, relative to this element.
  std::vector<Element> All(const char* path) const;
  std::optional<Element> First(const char* path) const;
  // Of an element or an attribute; empty if there is none.
  std::string Text(const char* path) const;
  std::string Dump() const;

  void Set(const char* attribute, const std::string& value) const;
  void SetText(const std::string& text) const;
  Element Add(const char* name, Attributes attributes = {}) const;
  // The first child of that name, which is added if there is none.
  Element Child(const char* name) const;
  // Removes elements or attributes. Handles to them must not be used again.
  void Remove(const char* path) const;

 private:
  Element(std::shared_ptr<void> document, _xmlNode* node)
      : document_(std::move(document)), node_(node) {}

  std::shared_ptr<void> document_;
  _xmlNode* node_;
};

}  // namespace ark::virt
