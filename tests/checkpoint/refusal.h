// The check that a broken or unserved model is refused by name.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "engine/base/error.h"

namespace nibble::test {

// `load` throws Error(kBadModel), and its message holds `words`.
inline testing::AssertionResult IsRefused(const std::function<void()>& load,
                                          const std::string& words) {
  try {
    load();
  } catch (const Error& error) {
    const std::string message = error.what();
    return testing::AssertionResult(error.kind() == ErrorKind::kBadModel &&
                                    message.find(words) != std::string::npos)
           << "wanted \"" << words << "\" in: " << message;
  }
  return testing::AssertionFailure() << "it was accepted; wanted \"" << words << "\"";
}

}  // namespace nibble::test
