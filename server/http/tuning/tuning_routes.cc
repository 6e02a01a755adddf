#include "server/http/tuning/tuning_routes.h"

#include <string>
#include <utility>

#include "server/http/tuning/download.h"
#include "server/http/tuning/tuning_replies.h"
#include "server/http/tuning/tuning_requests.h"
#include "server/tuning/tuner.h"

namespace nibble::http {
namespace {

constexpr int kDefaultPageSize = 20;

Tuner& TunerOf(const Call& call) {
  if (call.tuner == nullptr) throw Error(ErrorKind::kInvalidArgument, kFineTuningIsOff);
  return *call.tuner;
}

template <typename Record>
std::unique_ptr<Responder> AnswerWith(const Record& record) {
  std::string body;
  JsonText json(body);
  WriteRecord(record, json);
  return Immediately(JsonResponse(std::move(body)));
}

std::unique_ptr<Responder> AnswerDeleted(const char* object, const std::string& id) {
  std::string body;
  JsonText json(body);
  json.Raw(R"({"object":)").String(object).Raw(R"(,"id":)").String(id).Raw(R"(,"deleted":true})");
  return Immediately(JsonResponse(std::move(body)));
}

}  // namespace

std::unique_ptr<Responder> AnswerUpload(const Call& call) {
  Tuner& tuner = TunerOf(call);
  const Upload upload = ParseUpload(call.request);
  return AnswerWith(tuner.AddFile(upload.filename, upload.content));
}

std::unique_ptr<Responder> AnswerFiles(const Call& call) {
  Tuner& tuner = TunerOf(call);
  const std::string& query = call.request.query;
  return AnswerWith(tuner.ListFiles(ParsePageQuery(query, kMaxPageSize), ParseFileKind(query)));
}

std::unique_ptr<Responder> AnswerFile(const Call& call) {
  return AnswerWith(TunerOf(call).File(call.argument));
}

std::unique_ptr<Responder> AnswerFileContent(const Call& call) {
  Tuner& tuner = TunerOf(call);
  const tuning::FileRecord file = tuner.File(call.argument);
  return Download(call, tuner.PathOf(file), file.filename);
}

std::unique_ptr<Responder> AnswerDeleteFile(const Call& call) {
  TunerOf(call).DeleteFile(call.argument);
  return AnswerDeleted("file", call.argument);
}

std::unique_ptr<Responder> AnswerCreateJob(const Call& call) {
  Tuner& tuner = TunerOf(call);
  return AnswerWith(tuner.CreateJob(ParseJobRequest(call.request.body)));
}

std::unique_ptr<Responder> AnswerJobs(const Call& call) {
  Tuner& tuner = TunerOf(call);
  const std::string& query = call.request.query;
  return AnswerWith(tuner.ListJobs(ParsePageQuery(query, kDefaultPageSize), ParseJobFilter(query)));
}

std::unique_ptr<Responder> AnswerJob(const Call& call) {
  return AnswerWith(TunerOf(call).Job(call.argument));
}

std::unique_ptr<Responder> AnswerCancel(const Call& call) {
  return AnswerWith(TunerOf(call).CancelJob(call.argument));
}

std::unique_ptr<Responder> AnswerPause(const Call& call) {
  return AnswerWith(TunerOf(call).PauseJob(call.argument));
}

std::unique_ptr<Responder> AnswerResume(const Call& call) {
  return AnswerWith(TunerOf(call).ResumeJob(call.argument));
}

std::unique_ptr<Responder> AnswerEvents(const Call& call) {
  Tuner& tuner = TunerOf(call);
  const tuning::PageQuery query = ParsePageQuery(call.request.query, kDefaultPageSize);
  return AnswerWith(tuner.ListEvents(call.argument, query));
}

std::unique_ptr<Responder> AnswerCheckpoints(const Call& call) {
  Tuner& tuner = TunerOf(call);
  const tuning::PageQuery query = ParsePageQuery(call.request.query, kDefaultPageSize);
  return AnswerWith(tuner.ListCheckpoints(call.argument, query));
}

std::unique_ptr<Responder> AnswerDeleteModel(const Call& call) {
  TunerOf(call).DeleteModel(call.argument);
  return AnswerDeleted("model", call.argument);
}

}  // namespace nibble::http
