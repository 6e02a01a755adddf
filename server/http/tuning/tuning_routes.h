// The routes of files, fine-tuning jobs and tuned models. All of them wait for the disk.
#pragma once

#include <memory>

#include "server/http/routes.h"

namespace nibble::http {

// What each answers, with a 400, on a server without a tuner.
constexpr char kFineTuningIsOff[] =
    "fine-tuning is off: start the server with --enable-fine-tuning";

std::unique_ptr<Responder> AnswerUpload(const Call& call);
std::unique_ptr<Responder> AnswerFiles(const Call& call);
std::unique_ptr<Responder> AnswerFile(const Call& call);
std::unique_ptr<Responder> AnswerFileContent(const Call& call);
std::unique_ptr<Responder> AnswerDeleteFile(const Call& call);

std::unique_ptr<Responder> AnswerCreateJob(const Call& call);
std::unique_ptr<Responder> AnswerJobs(const Call& call);
std::unique_ptr<Responder> AnswerJob(const Call& call);
std::unique_ptr<Responder> AnswerCancel(const Call& call);
std::unique_ptr<Responder> AnswerPause(const Call& call);
std::unique_ptr<Responder> AnswerResume(const Call& call);
std::unique_ptr<Responder> AnswerEvents(const Call& call);
std::unique_ptr<Responder> AnswerCheckpoints(const Call& call);

std::unique_ptr<Responder> AnswerDeleteModel(const Call& call);

}  // namespace nibble::http
