#include "server/http/guard.h"

#include <gtest/gtest.h>

namespace kamerton::server::http {
namespace {

bool answers_to(const char* host, bool loopback) {
  return !Guard({}, loopback).intercept({.method = "GET", .headers = {{"host", host}}});
}

// The end-to-end tests listen only on loopback.
TEST(Guard, TakesPrivateNamesOnlyOffLoopback) {
  for (const char* host : {"desktop:8080", "desktop.local", "host.docker.internal:8080"}) {
    EXPECT_TRUE(answers_to(host, false)) << host;
    EXPECT_FALSE(answers_to(host, true)) << host;
  }
}

TEST(Guard, RefusesPublicNamesEverywhere) {
  for (const char* host : {"site.example", "desktop.local.example", "127.0.0.1.example:80"}) {
    EXPECT_FALSE(answers_to(host, false)) << host;
  }
}

}  // namespace
}  // namespace kamerton::server::http
