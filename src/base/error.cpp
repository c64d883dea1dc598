#include "base/error.h"

#include <system_error>

namespace kamerton {

std::string system_message(int error_number) {
  return std::generic_category().message(error_number);
}

void fail_assertion(const char* condition, const char* file, int line) {
  throw InternalError("internal error: `{}` is false at {}:{}; please report this", condition, file,
                      line);
}

}  // namespace kamerton
