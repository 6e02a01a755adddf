// The channel over which our own clients reach a server.
#pragma once

#include <grpcpp/grpcpp.h>

#include <memory>
#include <string>

#include "engine/base/files.h"
#include "server/service/client_access.h"

namespace nibble {

inline std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                                  const ClientAccess& access) {
  grpc::ChannelArguments arguments;
  // A proxy would see the key and the conversation, or be timed with the server.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::SslCredentialsOptions trust;
  if (!access.ca_file.empty()) trust.pem_root_certs = ReadTextFile(access.ca_file);
  const bool is_tls = access.tls || !access.ca_file.empty();
  return grpc::CreateCustomChannel(
      address, is_tls ? grpc::SslCredentials(trust) : grpc::InsecureChannelCredentials(),
      arguments);
}

}  // namespace nibble
