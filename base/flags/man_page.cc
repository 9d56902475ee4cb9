#include <fmt/core.h>

#include <sstream>
#include <utility>

#include "base/flags/manual.h"

namespace ark {
namespace {

// Text that roff prints as it is, so that an option can be copied from the page.
std::string Plain(std::string_view text) {
  std::string plain = text.starts_with('.') ? "\\&" : "";
  for (const char c : text) {
    switch (c) {
      case '\\':
        plain += "\\e";
        break;
      case '-':
        plain += "\\-";
        break;
      case '\'':
        plain += "\\(aq";
        break;
      case '~':
        plain += "\\(ti";
        break;
      default:
        plain += c == '\n' ? ' ' : c;
    }
  }
  return plain;
}

std::string Bold(std::string_view text) { return "\\fB" + Plain(text) + "\\fR"; }
std::string Italic(std::string_view text) { return "\\fI" + Plain(text) + "\\fR"; }

std::string Sentence(const std::string& text) {
  return Plain(text) + (text.empty() || text.ends_with('.') ? "" : ".");
}

std::string Spelling(const ManualParameter& parameter) {
  if (!parameter.is_option()) return Italic(parameter.name);
  return Bold(parameter.name) + (parameter.value.empty() ? "" : " " + Italic(parameter.value));
}

// What must be given, and the positional parameters.
std::string Synopsis(const std::string& name, const std::vector<ManualParameter>& parameters) {
  std::string text = Bold(name);
  std::string program;
  bool has_options = false;
  for (const ManualParameter& parameter : parameters) {
    const std::string word = Spelling(parameter) + (parameter.repeated ? "..." : "");
    if (parameter.is_program) {
      program = (parameters.size() > 1 ? " \\-\\- " : " ") + word;
    } else if (parameter.required) {
      text += " " + word;
    } else if (parameter.is_option()) {
      has_options = true;
    } else {
      text += " [" + word + "]";
    }
  }
  return text + (has_options ? " [" + Italic("OPTION") + "...]" : "") + program;
}

std::string List(const std::vector<ManualParameter>& parameters) {
  std::string text;
  for (const ManualParameter& parameter : parameters) {
    text += fmt::format(".TP\n{}\n{}", Spelling(parameter), Sentence(parameter.help));
    if (!parameter.fallback.empty()) text += " The default is " + Bold(parameter.fallback) + ".";
    if (parameter.repeated && parameter.is_option()) text += " It may be repeated.";
    text += "\n";
  }
  return text;
}

}  // namespace

std::string FormatManPage(const Manual& manual) {
  std::string title = manual.program;
  for (char& c : title) c = c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
  std::string_view summary = manual.summary;
  if (summary.ends_with('.')) summary.remove_suffix(1);
  // No date, so that a build is reproducible.
  std::string page = fmt::format(
      ".TH {} {} \"\" \"Ark {}\" \"Ark Manual\"\n.nh\n.ad l\n.SH NAME\n{} \\- {}\n"
      ".SH SYNOPSIS\n{}\n.SH OPTIONS\n{}",
      Plain(title), manual.section, ARK_VERSION, Plain(manual.program), Plain(summary),
      Synopsis(manual.program + (manual.commands.empty() ? "" : " COMMAND"), manual.options),
      List(manual.options));
  if (!manual.commands.empty()) page += ".SH COMMANDS\n";
  std::string heading;
  for (const ManualCommand& command : manual.commands) {
    if (std::exchange(heading, command.heading) != command.heading) {
      page += ".SS " + Plain(heading) + "\n";
    }
    page += fmt::format(".TP\n{}\n{}\n",
                        Synopsis(manual.program + " " + command.name, command.parameters),
                        Sentence(command.summary));
    if (!command.parameters.empty()) page += ".RS\n" + List(command.parameters) + ".RE\n";
  }
  for (const ManualTopic& topic : manual.topics) {
    page += ".SH " + Plain(topic.title) + "\n";
    std::istringstream paragraphs(topic.text);
    const char* gap = "";
    for (std::string paragraph; std::getline(paragraphs, paragraph);) {
      page += std::exchange(gap, ".PP\n") + Plain(paragraph) + "\n";
    }
  }
  return page;
}

}  // namespace ark
