// The flags of `nibble serve`. They have vLLM's names where vLLM has one.
#pragma once

#include <spdlog/common.h>

#include <CLI/CLI.hpp>
#include <string>
#include <vector>

#include "engine/backend/backend.h"
#include "engine/base/sampling_defaults.h"
#include "engine/checkpoint/quantize.h"
#include "engine/engine.h"
#include "server/grpc/grpc_server.h"
#include "server/http/http_options.h"
#include "server/service/log.h"
#include "server/service/service.h"

namespace nibble {

struct AdapterFlags {
  struct Module {
    std::string name;
    std::string path;  // A PEFT folder, or its name on the hub.
  };

  bool enabled = false;  // The other flags of adapters, and fine-tuning, imply it.
  std::vector<Module> modules;
  int max_loras = 8;
  int max_rank = 0;  // 0 is 16, or the largest among `modules`.
};

struct TuningFlags {
  bool enabled = false;
  std::string state_folder;  // Empty is the user's own.
  int64_t memory_bytes = 0;  // 0 is the back end's choice.
  int64_t max_storage_bytes = int64_t{20} << 30;
};

struct AccessFiles {
  std::string api_keys;
  std::string admin_keys;
  std::string certificate;
  std::string private_key;
};

struct ServeFlags {
  std::string config_file;
  std::string model;
  std::string revision;
  std::string chat_template_file;
  Quantization quantization = Quantization::kNone;
  SamplingDefaults sampling_overrides;
  BackendOptions backend;  // A max_context of 0 is the model's, or as much of it as fits.
  EngineOptions engine;
  ServiceOptions service;
  AdapterFlags adapters;
  TuningFlags tuning;
  HttpOptions http;
  AccessFiles access_files;
  int max_connections = 0;  // 0 is the transports' own limit, or more for a long queue.
  int grpc_port = GrpcOptions().port;
  int shutdown_delay_seconds = 0;
  int shutdown_seconds = 25;  // Kubernetes kills a pod 30 s after it asked it to stop.
  spdlog::level::level_enum log_level = spdlog::level::info;
  LogFormat log_format = LogFormat::kText;
  bool log_requests = true;
  std::vector<std::string> notes;  // For the log, on flags that change nothing.
};

// The second argument of each must outlive `command`.
void AddQuantizationFlag(CLI::App& command, Quantization& quantization);
void AddDeviceFlags(CLI::App& command, BackendOptions& backend);
void AddServeFlags(CLI::App& command, ServeFlags& flags);

// After parsing: fills what the command line left out from the environment, then from the file.
void CompleteServeFlags(CLI::App& command, ServeFlags& flags);

}  // namespace nibble
