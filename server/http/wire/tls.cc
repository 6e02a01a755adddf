#include "server/http/wire/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <string>

#include "engine/base/error.h"
#include "engine/base/files.h"

namespace nibble::http {
namespace {

template <typename Object>
using OpenSslPtr = std::unique_ptr<Object, void (*)(Object*)>;

[[noreturn]] void RefuseIdentity(const std::string& problem) {
  const char* const reason = ERR_reason_error_string(ERR_peek_last_error());
  const std::string detail = reason == nullptr ? "" : std::string(" (") + reason + ")";
  ERR_clear_error();
  throw Error(ErrorKind::kInvalidArgument, problem + detail);
}

OpenSslPtr<BIO> PemReader(const std::string& pem) {
  return {BIO_new_mem_buf(pem.data(), static_cast<int>(pem.size())), BIO_free_all};
}

// Without it, OpenSSL would ask at the terminal.
int NoPassphrase(char* /*text*/, int /*size*/, int /*is_writing*/, void* /*data*/) { return -1; }

void UseChain(SSL_CTX* context, const std::string& pem) {
  const OpenSslPtr<BIO> reader = PemReader(pem);
  const auto next = [&reader] {
    return OpenSslPtr<X509>(PEM_read_bio_X509(reader.get(), nullptr, NoPassphrase, nullptr),
                            X509_free);
  };
  const OpenSslPtr<X509> own = next();
  if (!own) RefuseIdentity("the certificate file holds no certificate in PEM");
  if (SSL_CTX_use_certificate(context, own.get()) != 1) {
    RefuseIdentity("the certificate cannot be used");
  }
  while (const OpenSslPtr<X509> issuer = next()) {
    if (SSL_CTX_add1_chain_cert(context, issuer.get()) != 1) {
      RefuseIdentity("a certificate of the chain cannot be used");
    }
  }
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    RefuseIdentity("a certificate of the chain is broken");
  }
  ERR_clear_error();
}

void UsePrivateKey(SSL_CTX* context, const std::string& pem) {
  const OpenSslPtr<EVP_PKEY> key(
      PEM_read_bio_PrivateKey(PemReader(pem).get(), nullptr, NoPassphrase, nullptr), EVP_PKEY_free);
  if (!key) RefuseIdentity("the key file holds no private key in PEM, or one with a passphrase");
  if (SSL_CTX_use_PrivateKey(context, key.get()) != 1 || SSL_CTX_check_private_key(context) != 1) {
    RefuseIdentity("the key is not that of the first certificate");
  }
}

}  // namespace

TlsContext MakeTlsContext(const TlsIdentity& identity) {
  ERR_clear_error();
  TlsContext context(SSL_CTX_new(TLS_server_method()), SSL_CTX_free);
  if (!context) throw Error(ErrorKind::kInternal, "OpenSSL could not set up TLS");
  SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION);
  SSL_CTX_set_options(context.get(), SSL_OP_NO_RENEGOTIATION);
  // Writes then behave like a socket's, and an idle connection holds no buffers.
  SSL_CTX_set_mode(context.get(), SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_RELEASE_BUFFERS);
  UseChain(context.get(), identity.certificate_chain);
  UsePrivateKey(context.get(), identity.private_key);
  return context;
}

TlsIdentity ReadTlsIdentity(const std::filesystem::path& certificate_file,
                            const std::filesystem::path& key_file) {
  TlsIdentity identity{ReadTextFile(certificate_file), ReadTextFile(key_file)};
  try {
    MakeTlsContext(identity);
  } catch (const Error& error) {
    throw Error(error.kind(), "cannot serve TLS with the certificate " + certificate_file.string() +
                                  " and the key " + key_file.string() + ": " + error.what());
  }
  return identity;
}

}  // namespace nibble::http
