#include "base/flags/toml_file.h"

#include <fcntl.h>
#include <fmt/core.h>

#include <array>
#include <cerrno>
#include <sstream>

#include "base/fd.h"
#include "base/text/ascii.h"
#include "base/text/quantities.h"

namespace ark {
namespace {

// Text that is pasted from a web page has no-break spaces, which look like any other.
std::string WithPlainSpaces(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    if (TakePrefix(text, "\xC2\xA0")) {
      plain += ' ';
    } else {
      plain += text.front();
      text.remove_prefix(1);
    }
  }
  return plain;
}

// toml++ speaks of its grammar, so this adds the line and what people usually get wrong in one.
std::string Explain(const toml::parse_error& error, std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return "the file is UTF-16; save it as UTF-8";
  }
  std::istringstream lines{std::string(text)};
  std::string line;
  for (std::uint32_t left = error.source().begin.line; left > 0; --left) std::getline(lines, line);
  return fmt::format(R"(cannot read {}: {}. Each key is set once, in UTF-8, as in: key = "text")",
                     Quote(Trim(line)), error.description());
}

}  // namespace

Error ErrorAt(const std::string& path, std::uint32_t line, std::string_view message) {
  return {ErrorCode::kInvalid, fmt::format("{}:{}: {}", path, line, message)};
}

Result<std::string> ReadTextFile(const std::string& path, std::size_t bytes_max,
                                 std::string_view kind) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text;
  std::array<char, 4096> piece{};
  while (text.size() <= bytes_max) {
    const ssize_t length = file.valid() ? read(file.get(), piece.data(), piece.size()) : -1;
    if (length < 0) return Error::FromErrno(errno, "cannot read " + path);
    if (length == 0) return text;
    text.append(piece.data(), static_cast<std::size_t>(length));
  }
  return Error(ErrorCode::kInvalid, fmt::format("{} is larger than {}, so it is no {}", path,
                                                FormatSize(bytes_max), kind));
}

Result<toml::table> ParseToml(std::string_view text, const std::string& path) {
  try {
    return toml::parse(WithPlainSpaces(text));
  } catch (const toml::parse_error& error) {
    return ErrorAt(path, error.source().begin.line, Explain(error, text));
  }
}

}  // namespace ark
