// Writes fine-tuning's records as the objects of OpenAI's API.
#pragma once

#include "server/http/json_text.h"
#include "server/tuning/records.h"

namespace nibble::http {

void WriteRecord(const tuning::FileRecord& file, JsonText& json);
void WriteRecord(const tuning::JobRecord& job, JsonText& json);
void WriteRecord(const tuning::EventRecord& event, JsonText& json);
void WriteRecord(const tuning::CheckpointRecord& checkpoint, JsonText& json);

template <typename Record>
void WriteRecord(const tuning::Page<Record>& page, JsonText& json) {
  json.Raw(R"({"object":"list","data":)");
  json.Array(page.records, [&json](const Record& record) { WriteRecord(record, json); });
  if (!page.records.empty()) {
    json.Raw(R"(,"first_id":)").String(page.records.front().id);
    json.Raw(R"(,"last_id":)").String(page.records.back().id);
  }
  json.Raw(R"(,"has_more":)").Raw(page.has_more ? "true}" : "false}");
}

}  // namespace nibble::http
