// Loads the vocabulary that the command line names, then answers each line of JSON on stdin with a
// line on stdout. What bad input may throw becomes {"error": message}.

#include <iostream>

#include "base/error.h"
#include "formats/gguf/reader.h"
#include "text/driver.h"

int main(int count, char** arguments) try {
  using namespace kamerton;
  KAMERTON_ASSERT(count == 2);
  const Tokenizer tokenizer(GgufFile::read_metadata(arguments[1]));
  const test::Answer answer = test::make_answer(tokenizer);
  for (std::string line; std::getline(std::cin, line);) {
    test::Json reply;
    try {
      reply = answer(test::Json::parse(line));
    } catch (const ArgumentError& error) {
      reply = {{"error", error.what()}};
    } catch (const UnsupportedError& error) {
      reply = {{"unsupported", error.what()}};
    }
    std::cout << reply << '\n';
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
