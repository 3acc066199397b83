// What the test programs share.

#pragma once

#include <cstdio>
#include <cstdlib>

/// Unlike `assert`, this is checked in every kind of build.
#define EXPECT(...)                                                            \
  do {                                                                         \
    if (!(__VA_ARGS__)) {                                                      \
      std::fprintf(stderr, "%s:%d: expected %s\n", __FILE__, __LINE__,         \
                   #__VA_ARGS__);                                              \
      std::abort();                                                            \
    }                                                                          \
  } while (false)
