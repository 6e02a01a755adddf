// Forms as clients write them, and the parts of a request's target.
#include "server/http/tuning/multipart.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "engine/base/error.h"
#include "server/http/url.h"
#include "tests/support/random.h"

namespace nibble::test {
namespace {

constexpr char kFormType[] = "multipart/form-data; boundary=edge";

struct WrittenForm {
  std::vector<std::string> filenames;
  std::vector<std::string> contents;
  std::string body;
};

std::string Medley(Random& random, const std::vector<std::string>& pieces) {
  std::string text;
  for (int left = random.Int(0, 9); left > 0; --left) {
    text += pieces[random.Int(0, static_cast<int>(pieces.size()))];
  }
  return text;
}

// Its contents are full of what is nearly a boundary, and its names of what is nearly syntax.
WrittenForm RandomForm(Random& random) {
  WrittenForm form;
  if (random.Int(0, 2) == 0) form.body = "A preamble.\r\n";
  for (int left = random.Int(1, 5); left > 0; --left) {
    const std::string& filename =
        form.filenames.emplace_back(Medley(random, {"a", "é", ";", " name=", "\"", "\\", "/"}));
    const std::string& content = form.contents.emplace_back(Medley(
        random,
        {"\r\n", "\r", "--", "x--edge", "\r\n--edg!", "\r\n--edgex", "\r\n--edge--x", {'\0'}}));
    form.body += "--edge" + Medley(random, {"", " ", "\t"}) + "\r\nContent-Type: text/plain\r\n";
    form.body += "content-DISPOSITION: form-data; filename=\"";
    for (const char c : filename) form.body += std::string(c == '"' || c == '\\' ? 1 : 0, '\\') + c;
    form.body += "\"; name=file\r\n\r\n" + content + "\r\n";
  }
  form.body += "--edge--";
  return form;
}

TEST(Multipart, GivesBackWhatWasWritten) {
  Random random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const WrittenForm form = RandomForm(random);
    const std::string body = form.body + (trial % 2 == 0 ? "\r\nAn epilogue." : "");
    const std::vector<http::FormPart> parts = http::ParseMultipart(kFormType, body);
    ASSERT_EQ(parts.size(), form.contents.size()) << body;
    for (size_t i = 0; i < parts.size(); ++i) {
      EXPECT_EQ(parts[i].name, "file");
      EXPECT_EQ(parts[i].filename.value_or("absent"), form.filenames[i]);
      EXPECT_EQ(parts[i].content, form.contents[i]);
    }
  }
}

TEST(Multipart, RefusesABodyCutAnywhere) {
  Random random(2);
  for (int trial = 0; trial < 10; ++trial) {
    const std::string body = RandomForm(random).body;
    for (size_t size = 0; size < body.size(); ++size) {
      const std::string cut = body.substr(0, size);
      if (cut.ends_with("\r\n--edge--")) continue;  // That is a whole form, by chance.
      EXPECT_THROW(http::ParseMultipart(kFormType, cut), Error) << cut;
    }
  }
}

TEST(Multipart, ADamagedBodyIsRefusedOrGivesPiecesOfItself) {
  Random random(3);
  int num_refused = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    std::string body = RandomForm(random).body;
    body[random.Int(0, static_cast<int>(body.size()))] = "\"\\;=:-\r\n"[random.Int(0, 9)];
    try {
      for (const http::FormPart& part : http::ParseMultipart(kFormType, body)) {
        EXPECT_EQ(body.substr(part.content.data() - body.data(), part.content.size()),
                  part.content);
      }
    } catch (const Error& error) {
      num_refused += error.kind() == ErrorKind::kInvalidArgument ? 1 : 0;
    }
  }
  EXPECT_GT(num_refused, 100);
}

TEST(Multipart, KeepsToItsTypeAndLimits) {
  const std::string part = "--edge\r\nContent-Disposition: form-data; name=\"a\"\r\n\r\nb\r\n";
  const std::string form = part + "--edge--\r\n";
  const auto parts = http::ParseMultipart(R"(Multipart/Form-Data;a=b; BOUNDARY="edge")", form);
  EXPECT_FALSE(parts.at(0).filename.has_value());
  for (const char* type : {"", "text/plain; boundary=edge", "multipart/form-data; boundary="}) {
    EXPECT_THROW(http::ParseMultipart(type, form), Error) << type;
  }
  std::string full = form;
  for (size_t i = 1; i < http::kMaxFormParts; ++i) full.insert(0, part);
  EXPECT_EQ(http::ParseMultipart(kFormType, full).size(), http::kMaxFormParts);
  EXPECT_THROW(http::ParseMultipart(kFormType, part + full), Error);
  const std::string padding = "--edge\r\nA: " + std::string(http::kMaxPartHeaderBytes, 'a');
  EXPECT_THROW(http::ParseMultipart(kFormType, padding + form.substr(6)), Error);
}

TEST(Url, AParameterIsOneSegmentUnlessItIsLast) {
  const auto match = [](const char* pattern, const char* path) {
    return http::MatchPath(pattern, path).value_or("no match");
  };
  EXPECT_EQ(match("/a", "/a"), "");
  EXPECT_EQ(match("/a/{x}", "/a/b/c"), "b/c");
  EXPECT_EQ(match("/a/{x}/c", "/a/b/c"), "b");
  for (const char* path : {"/a/c", "/a//c", "/a/b/b/c", "/a/b/c/"}) {
    EXPECT_EQ(match("/a/{x}/c", path), "no match");
  }
}

TEST(Url, AQueryIsSplitBeforeItIsDecoded) {
  const std::vector<std::pair<std::string, std::string>> expected = {
      {"m[a]", "b c&+=%"}, {"bare", ""}, {"x", "%zz"}};
  EXPECT_EQ(http::ParseQuery("m%5Ba%5D=b+c%26%2B=%&&bare&x=%zz&"), expected);
}

}  // namespace
}  // namespace nibble::test
