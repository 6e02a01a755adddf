// Reads the bodies and queries of OpenAI's Files and Fine-tuning APIs. What cannot be honoured is
// thrown as Error(kInvalidArgument), naming the field.
#pragma once

#include <string>
#include <string_view>

#include "server/http/wire/message.h"
#include "server/tuning/records.h"

namespace nibble::http {

constexpr int kMaxPageSize = 10000;

struct Upload {
  std::string filename;
  std::string_view content;  // A piece of the request's body.
};

Upload ParseUpload(const Request& request);
tuning::JobRequest ParseJobRequest(std::string_view body);

tuning::PageQuery ParsePageQuery(std::string_view query, int default_limit);
tuning::FileKind ParseFileKind(std::string_view query);
tuning::JobFilter ParseJobFilter(std::string_view query);

}  // namespace nibble::http
