#include "libvirt-hooks/xml.h"

#include <libxml/parser.h>
#include <libxml/xpath.h>

#include <climits>

namespace ark::virt {
namespace {

const xmlChar* Chars(const char* text) { return reinterpret_cast<const xmlChar*>(text); }

std::shared_ptr<void> Own(xmlDoc* document) { return {document, xmlFreeDoc}; }

std::string Take(xmlChar* text) {
  std::string copy = text == nullptr ? "" : reinterpret_cast<const char*>(text);
  xmlFree(text);
  return copy;
}

}  // namespace

Result<Element> Element::Parse(std::string_view text, const char* root) {
  constexpr int kOptions =
      XML_PARSE_NONET | XML_PARSE_NOBLANKS | XML_PARSE_NOERROR | XML_PARSE_NOWARNING;
  xmlDoc* document =
      text.size() > INT_MAX
          ? nullptr
          : xmlReadMemory(text.data(), static_cast<int>(text.size()), nullptr, "UTF-8", kOptions);
  Element element(Own(document), xmlDocGetRootElement(document));
  if (element.node_ == nullptr || xmlStrEqual(element.node_->name, Chars(root)) == 0) {
    return Error(ErrorCode::kInvalid, std::string("the XML is not a well-formed <") + root + ">");
  }
  return element;
}

Element Element::New(const char* root, Attributes attributes) {
  xmlDoc* document = xmlNewDoc(Chars("1.0"));
  Element element(Own(document), xmlNewDocNode(document, nullptr, Chars(root), nullptr));
  xmlDocSetRootElement(document, element.node_);
  for (const auto& [name, value] : attributes) element.Set(name, value);
  return element;
}

std::vector<Element> Element::All(const char* path) const {
  const std::unique_ptr<xmlXPathContext, decltype(&xmlXPathFreeContext)> context(
      xmlXPathNewContext(node_->doc), xmlXPathFreeContext);
  const std::unique_ptr<xmlXPathObject, decltype(&xmlXPathFreeObject)> found(
      xmlXPathNodeEval(node_, Chars(path), context.get()), xmlXPathFreeObject);
  ARK_CHECK(found != nullptr);
  std::vector<Element> elements;
  for (int i = 0; found->nodesetval != nullptr && i < found->nodesetval->nodeNr; ++i) {
    elements.push_back({document_, found->nodesetval->nodeTab[i]});
  }
  return elements;
}

std::optional<Element> Element::First(const char* path) const {
  const std::vector<Element> all = All(path);
  return all.empty() ? std::nullopt : std::optional(all.front());
}

std::string Element::Text(const char* path) const {
  const std::optional<Element> found = First(path);
  return found ? Take(xmlNodeGetContent(found->node_)) : "";
}

std::string Element::Dump() const {
  const std::unique_ptr<xmlBuffer, decltype(&xmlBufferFree)> buffer(xmlBufferCreate(),
                                                                    xmlBufferFree);
  xmlNodeDump(buffer.get(), node_->doc, node_, 0, 1);
  return reinterpret_cast<const char*>(xmlBufferContent(buffer.get()));
}

void Element::Set(const char* attribute, const std::string& value) const {
  xmlSetProp(node_, Chars(attribute), Chars(value.c_str()));
}

void Element::SetText(const std::string& text) const {
  // Unlike adding, setting would read entities in it.
  xmlNodeSetContent(node_, nullptr);
  xmlNodeAddContent(node_, Chars(text.c_str()));
}

Element Element::Add(const char* name, Attributes attributes) const {
  Element child(document_, xmlNewChild(node_, nullptr, Chars(name), nullptr));
  for (const auto& [attribute, value] : attributes) child.Set(attribute, value);
  return child;
}

Element Element::Child(const char* name) const {
  const std::optional<Element> found = First(name);
  return found ? *found : Add(name);
}

void Element::Remove(const char* path) const {
  // One match may lie inside another, so none is freed until all are apart.
  const std::vector<Element> doomed = All(path);
  for (const Element& element : doomed) xmlUnlinkNode(element.node_);
  for (const Element& element : doomed) xmlFreeNode(element.node_);
}

}  // namespace ark::virt
