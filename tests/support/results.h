#pragma once

#include <gtest/gtest.h>

#include "base/result.h"

namespace ark {

template <typename T>
testing::AssertionResult IsOk(const Result<T>& result) {
  if (result) return testing::AssertionSuccess();
  return testing::AssertionFailure() << result.error().message();
}

// Failed with `code`, and with `text` somewhere in the message.
template <typename T>
testing::AssertionResult FailsWith(const Result<T>& result, ErrorCode code,
                                   std::string_view text = {}) {
  if (result) return testing::AssertionFailure() << "it succeeded";
  if (result.Is(code) && result.error().message().find(text) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "it failed with code " << static_cast<int>(result.error().code()) << ": "
         << result.error().message();
}

}  // namespace ark

#define ASSERT_OK(...) ASSERT_TRUE(::ark::IsOk(__VA_ARGS__))
#define EXPECT_OK(...) EXPECT_TRUE(::ark::IsOk(__VA_ARGS__))
