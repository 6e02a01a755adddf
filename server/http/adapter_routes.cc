#include "server/http/adapter_routes.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>
#include <string>

#include "server/http/field.h"
#include "server/service/json.h"

namespace nibble::http {
namespace {

nlohmann::ordered_json ReadAdapterCall(const Call& call) {
  if (!call.service.runtime_adapters()) {
    throw Error(ErrorKind::kPermissionDenied,
                "loading and unloading adapters needs a server started with "
                "--allow-runtime-lora-updating");
  }
  return ParseClientJson(call.request.body, "");
}

std::unique_ptr<Responder> ConfirmAdapter(const std::string& name, const std::string& deed) {
  spdlog::info("adapter {} was {}", name, deed);
  return Immediately({{.headers = {{"Content-Type", "text/plain; charset=utf-8"}}},
                      "Success: LoRA adapter '" + name + "' " + deed + " successfully."});
}

}  // namespace

std::unique_ptr<Responder> AnswerLoadAdapter(const Call& call) {
  const nlohmann::ordered_json json = ReadAdapterCall(call);
  const Field body(json);
  const std::string name = body["lora_name"].String();
  const std::string path = body["lora_path"].String();
  if (path.empty() || path.find('\0') != std::string::npos) {
    body["lora_path"].Refuse("must name a folder on the server");
  }
  bool replace = false;
  body["load_inplace"].Read(replace);
  call.service.adapters().Load(name, path, replace);
  return ConfirmAdapter(name, "added");
}

std::unique_ptr<Responder> AnswerUnloadAdapter(const Call& call) {
  const nlohmann::ordered_json json = ReadAdapterCall(call);
  const std::string name = Field(json)["lora_name"].String();
  call.service.adapters().Unload(name);
  return ConfirmAdapter(name, "removed");
}

}  // namespace nibble::http
