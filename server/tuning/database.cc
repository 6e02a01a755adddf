#include "server/tuning/database.h"

#include <sqlite3.h>

#include <cstring>

#include "engine/base/error.h"

namespace nibble::tuning {
namespace {

constexpr int kBusyMilliseconds = 5000;  // For a person who is reading it with `sqlite3`.

void CheckSqlite(int result, sqlite3* connection) {
  if (result == SQLITE_OK || result == SQLITE_ROW || result == SQLITE_DONE) return;
  std::string message =
      std::string("the database in --state-dir failed: ") + sqlite3_errmsg(connection);
  const int cause = sqlite3_system_errno(connection);
  if ((result == SQLITE_IOERR || result == SQLITE_CANTOPEN) && cause != 0) {
    message.append(": ").append(std::strerror(cause));
  }
  throw Error(ErrorKind::kInternal, message);
}

}  // namespace

Rows::Rows(sqlite3_stmt* statement) : statement_(statement, sqlite3_finalize) {}

void Rows::Bind(int64_t value) {
  CheckSqlite(sqlite3_bind_int64(statement_.get(), ++num_bound_, value),
              sqlite3_db_handle(statement_.get()));
}

void Rows::Bind(double value) {
  CheckSqlite(sqlite3_bind_double(statement_.get(), ++num_bound_, value),
              sqlite3_db_handle(statement_.get()));
}

void Rows::Bind(std::string_view value) {
  // A null pointer, which an empty view may have, would bind NULL.
  CheckSqlite(sqlite3_bind_text64(statement_.get(), ++num_bound_, value.empty() ? "" : value.data(),
                                  value.size(),
                                  SQLITE_TRANSIENT,  // NOLINT(performance-no-int-to-ptr)
                                  SQLITE_UTF8),
              sqlite3_db_handle(statement_.get()));
}

bool Rows::Next() {
  const int result = sqlite3_step(statement_.get());
  CheckSqlite(result, sqlite3_db_handle(statement_.get()));
  return result == SQLITE_ROW;
}

bool Rows::IsNull(int column) const {
  return sqlite3_column_type(statement_.get(), column) == SQLITE_NULL;
}

void Rows::ReadColumn(int column, int64_t& value) const {
  value = sqlite3_column_int64(statement_.get(), column);
}

void Rows::ReadColumn(int column, int& value) const {
  value = sqlite3_column_int(statement_.get(), column);
}

void Rows::ReadColumn(int column, double& value) const {
  value = sqlite3_column_double(statement_.get(), column);
}

void Rows::ReadColumn(int column, std::string& value) const {
  const auto* text = reinterpret_cast<const char*>(sqlite3_column_text(statement_.get(), column));
  value.assign(text == nullptr ? "" : text, sqlite3_column_bytes(statement_.get(), column));
}

Database::Database(const std::filesystem::path& path) : connection_(nullptr, sqlite3_close) {
  sqlite3* connection = nullptr;
  const int result = sqlite3_open_v2(path.c_str(), &connection,
                                     SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, nullptr);
  connection_.reset(connection);
  CheckSqlite(result, connection);
  sqlite3_busy_timeout(connection, kBusyMilliseconds);
}

void Database::RunScript(const std::string& sql) {
  CheckSqlite(sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr),
              connection_.get());
}

Rows Database::Prepare(const std::string& sql) {
  sqlite3_stmt* statement = nullptr;
  CheckSqlite(sqlite3_prepare_v2(connection_.get(), sql.c_str(), -1, &statement, nullptr),
              connection_.get());
  return Rows(statement);
}

// After some failures SQLite has done this itself, so the result says nothing.
void Database::RollBack() {
  sqlite3_exec(connection_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
}

}  // namespace nibble::tuning
