// A thin, safe face on SQLite. Values are always bound, never written into SQL. Failures throw
// Error(kInternal).
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct sqlite3;
struct sqlite3_stmt;

namespace nibble::tuning {

// A statement and the row that it is at.
class Rows {
 public:
  explicit Rows(sqlite3_stmt* statement);

  // Each fills the next `?`.
  void Bind(int64_t value);
  void Bind(int value) { Bind(int64_t{value}); }
  void Bind(double value);
  void Bind(std::string_view value);
  template <typename Value>
  void Bind(const std::optional<Value>& value) {
    value ? Bind(*value) : void(++num_bound_);  // What is not bound is NULL.
  }

  bool Next();

  // Copies the row's columns, in order.
  template <typename... Values>
  void Read(Values&... values) const {
    int column = 0;
    (ReadColumn(column++, values), ...);
  }

 private:
  bool IsNull(int column) const;
  void ReadColumn(int column, int64_t& value) const;
  void ReadColumn(int column, int& value) const;
  void ReadColumn(int column, double& value) const;
  void ReadColumn(int column, std::string& value) const;
  template <typename Value>
  void ReadColumn(int column, std::optional<Value>& value) const {
    IsNull(column) ? value.reset() : ReadColumn(column, value.emplace());
  }

  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> statement_;
  int num_bound_ = 0;
};

// For one thread at a time.
class Database {
 public:
  explicit Database(const std::filesystem::path& path);

  void RunScript(const std::string& sql);

  template <typename... Values>
  Rows Query(const std::string& sql, const Values&... values) {
    Rows rows = Prepare(sql);
    (rows.Bind(values), ...);
    return rows;
  }

  template <typename... Values>
  void Run(const std::string& sql, const Values&... values) {
    Query(sql, values...).Next();
  }

  // The first column of the first row, if there is one.
  template <typename... Values>
  std::optional<int64_t> Number(const std::string& sql, const Values&... values) {
    Rows rows = Query(sql, values...);
    std::optional<int64_t> number;
    if (rows.Next()) rows.Read(number);
    return number;
  }

  // All that `change` does is on the disk when this returns, and none of it if it throws.
  template <typename Change>
  void Transact(const Change& change) {
    RunScript("BEGIN IMMEDIATE");
    try {
      change();
      RunScript("COMMIT");
    } catch (...) {
      RollBack();
      throw;
    }
  }

 private:
  Rows Prepare(const std::string& sql);
  void RollBack();

  std::unique_ptr<sqlite3, int (*)(sqlite3*)> connection_;
};

}  // namespace nibble::tuning
