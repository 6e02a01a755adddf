#include "server/http/tuning/multipart.h"

#include <strings.h>

#include <algorithm>
#include <cstring>

#include "engine/base/error.h"

namespace nibble::http {
namespace {

constexpr std::string_view kLineEnd = "\r\n";
constexpr size_t kMaxBoundaryBytes = 70;  // RFC 2046.

[[noreturn]] void RefuseForm(const std::string& complaint) {
  throw Error(ErrorKind::kInvalidArgument, "the multipart/form-data body " + complaint);
}

bool EqualsIgnoringCase(std::string_view text, std::string_view word) {
  return text.size() == word.size() && strncasecmp(text.data(), word.data(), word.size()) == 0;
}

void SkipBlanks(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
}

// Removes and returns the text before any of `stops`, less the blanks around it.
std::string_view TakeWord(std::string_view& text, std::string_view stops) {
  SkipBlanks(text);
  const std::string_view word = text.substr(0, text.find_first_of(stops));
  text.remove_prefix(word.size());
  return word.substr(0, word.find_last_not_of(" \t") + 1);
}

// Only a quote and a backslash are escaped with a backslash, since some clients send Windows paths
// as they are.
std::string TakeValue(std::string_view& text) {
  SkipBlanks(text);
  if (!text.starts_with('"')) return std::string(TakeWord(text, ";"));
  std::string value;
  for (size_t i = 1; i < text.size(); ++i) {
    if (text[i] == '"') {
      text.remove_prefix(i + 1);
      TakeWord(text, ";");
      return value;
    }
    const std::string_view rest = text.substr(i);
    if (rest.starts_with("\\\\") || (rest.starts_with("\\\"") && rest.size() > 2)) ++i;
    value += text[i];
  }
  RefuseForm("has a header whose quotes are not closed");
}

// Of a header's value such as `form-data; name="file"`.
std::optional<std::string> HeaderParameter(std::string_view header, std::string_view wanted) {
  TakeWord(header, ";");
  while (!header.empty()) {
    header.remove_prefix(1);
    const std::string_view name = TakeWord(header, "=;");
    if (!header.starts_with('=')) continue;
    header.remove_prefix(1);
    std::string value = TakeValue(header);
    if (EqualsIgnoringCase(name, wanted)) return value;
  }
  return std::nullopt;
}

std::string BoundaryOf(std::string_view content_type) {
  std::string_view rest = content_type;
  if (!EqualsIgnoringCase(TakeWord(rest, ";"), "multipart/form-data")) {
    throw Error(ErrorKind::kInvalidArgument,
                "the Content-Type must be multipart/form-data, as with `curl -F`");
  }
  std::string boundary = HeaderParameter(content_type, "boundary").value_or("");
  if (boundary.empty() || boundary.size() > kMaxBoundaryBytes) {
    RefuseForm("needs a boundary of 1 to 70 characters in its Content-Type");
  }
  return boundary;
}

// Removes a delimiter's line end, or finds the two hyphens of the last one. Returns false, and
// removes nothing, if the line only began like a delimiter.
bool TakeDelimiterEnd(std::string_view& rest, bool& is_last) {
  std::string_view line = rest;
  is_last = line.starts_with("--");
  if (is_last) line.remove_prefix(2);
  SkipBlanks(line);
  if (is_last) return line.empty() || line.starts_with(kLineEnd) || line == "\n";
  if (!line.starts_with(kLineEnd)) return false;
  rest = line.substr(kLineEnd.size());
  return true;
}

// Removes all up to the end of the next delimiter, and returns what came before it.
std::string_view TakeSection(std::string_view& rest, std::string_view delimiter, bool& is_last) {
  const std::string_view all = rest;
  while (!rest.empty()) {
    // Unlike string_view::find, this stays linear on a body full of near misses.
    const auto* found = static_cast<const char*>(
        memmem(rest.data(), rest.size(), delimiter.data(), delimiter.size()));
    if (found == nullptr) break;
    const size_t size = found - all.data();
    rest = all.substr(size + delimiter.size());
    if (TakeDelimiterEnd(rest, is_last)) return all.substr(0, size);
  }
  RefuseForm("ends before its closing boundary");
}

FormPart ParsePart(std::string_view section) {
  const size_t blank_line = section.substr(0, kMaxPartHeaderBytes).find("\r\n\r\n");
  if (blank_line == std::string_view::npos) {
    RefuseForm("has a part whose headers do not end within " + std::to_string(kMaxPartHeaderBytes) +
               " bytes");
  }
  std::optional<std::string> name;
  FormPart part{.content = section.substr(blank_line + 2 * kLineEnd.size())};
  for (std::string_view headers = section.substr(0, blank_line + kLineEnd.size());
       !headers.empty();) {
    std::string_view line = headers.substr(0, headers.find(kLineEnd));
    headers.remove_prefix(line.size() + kLineEnd.size());
    if (!EqualsIgnoringCase(TakeWord(line, ":"), "content-disposition")) continue;
    name = HeaderParameter(line, "name");
    part.filename = HeaderParameter(line, "filename");
  }
  if (!name) RefuseForm("has a part without a name in its Content-Disposition");
  part.name = std::move(*name);
  return part;
}

}  // namespace

std::vector<FormPart> ParseMultipart(std::string_view content_type, std::string_view body) {
  const std::string delimiter = "\r\n--" + BoundaryOf(content_type);
  const std::string_view opening = std::string_view(delimiter).substr(kLineEnd.size());
  bool is_last = false;
  // The first delimiter needs no line end before it, unless there is a preamble.
  std::string_view rest = body.substr(std::min(opening.size(), body.size()));
  if (!body.starts_with(opening) || !TakeDelimiterEnd(rest, is_last)) {
    rest = body;
    TakeSection(rest, delimiter, is_last);
  }
  std::vector<FormPart> parts;
  while (!is_last) {
    if (parts.size() == kMaxFormParts) {
      RefuseForm("has more than " + std::to_string(kMaxFormParts) + " parts");
    }
    parts.push_back(ParsePart(TakeSection(rest, delimiter, is_last)));
  }
  return parts;
}

}  // namespace nibble::http
