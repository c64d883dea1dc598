#pragma once

#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

#include "base/error.h"

namespace kamerton::test {

using Json = nlohmann::json;

/// Answers each line of JSON on stdin with a line on stdout, which is {"error": message} where
/// `answer` throws what bad input may cause.
template <typename Answer>
void answer_lines(const Answer& answer) {
  for (std::string line; std::getline(std::cin, line);) {
    Json reply;
    try {
      reply = answer(Json::parse(line));
    } catch (const ArgumentError& error) {
      reply = {{"error", error.what()}};
    } catch (const UnsupportedError& error) {
      reply = {{"error", error.what()}, {"unsupported", true}};
    }
    std::cout << reply << '\n';
  }
}

}  // namespace kamerton::test
