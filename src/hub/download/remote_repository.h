#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "formats/json_view.h"
#include "hub/download/http.h"
#include "hub/download/revision.h"

namespace kamerton::hub {

/// One model repository on the hub. Everything here throws NetworkError.
class RemoteRepository {
 public:
  RemoteRepository(const Settings& settings, std::string name);

  /// The newest commit of the main branch. A caller that can make do without it is not
  /// `patient`: there is then one attempt, unless the hub asks for a wait of a few seconds.
  Revision list(bool patient);

  /// Sends a file's bytes to `sink`, from `offset` or, if the server cannot, from the start.
  void fetch(const Revision& revision, const RepositoryFile& file, std::uint64_t offset,
             const HttpClient::Sink& sink);

  [[noreturn]] void throw_gated() const;

 private:
  JsonView get_json(const std::string& url, bool patient);
  void check(long status, std::string_view subject) const;

  const Settings& settings_;
  std::string name_;
  HttpClient http_;
};

}  // namespace kamerton::hub
