#include "hub/download/remote_repository.h"

#include <filesystem>
#include <utility>

#include "formats/diagnosis.h"
#include "hub/download/retries.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

constexpr std::size_t longest_answer = std::size_t{64} << 20U;
constexpr int most_pages = 200;
constexpr std::chrono::seconds short_wait{3};

/// Whether a path stays within the folder that it is joined to, and is fit to print.
bool is_contained(std::string_view path) {
  const auto is_control = [](unsigned char letter) { return letter < 0x20 || letter == 0x7F; };
  const auto is_name = [](const std::filesystem::path& part) {
    return part != "" && part != "." && part != ".." && part != "/";
  };
  return !path.empty() && std::ranges::none_of(path, is_control) &&
         std::ranges::all_of(std::filesystem::path(path), is_name);
}

std::string read_hash(const JsonView& value, std::size_t digits) {
  if (!is_hash(value.text(), digits)) {
    throw NetworkError("{}, which is not a hash; check HF_ENDPOINT or MODEL_ENDPOINT",
                       value.describe());
  }
  return std::string(value.text());
}

RepositoryFile read_file(const JsonView& entry) {
  RepositoryFile file{.path = std::string(entry["path"].text()),
                      .size = static_cast<std::uint64_t>(entry["size"].integer())};
  if (!is_contained(file.path)) {
    throw NetworkError("{}, which is not a safe file name; check HF_ENDPOINT or MODEL_ENDPOINT",
                       entry["path"].describe());
  }
  const JsonView hash = entry["lfs"] ? entry["lfs"]["oid"] : entry["oid"];
  // A gated repository shows stars in place of hashes to those who have no access.
  if (!hash.text().starts_with('*')) {
    file.hash = read_hash(hash, entry["lfs"] ? sha256_digits : git_hash_digits);
  }
  return file;
}

/// Reads `<https://...>; rel="next"`. Empty on the last page.
std::string next_page(std::string_view links) {
  const std::string_view before = links.substr(0, links.find(R"(>; rel="next")"));
  return std::string(before.size() == links.size() ? "" : before.substr(before.rfind('<') + 1));
}

}  // namespace

RemoteRepository::RemoteRepository(const Settings& settings, std::string name)
    : settings_(settings), name_(std::move(name)), http_(settings) {}

Revision RemoteRepository::list(bool patient) {
  const std::string api = fmt::format("{}/api/models/{}", settings_.endpoint, name_);
  try {
    Revision revision{read_hash(get_json(api + "/revision/main", patient)["sha"], git_hash_digits)};
    std::string url = fmt::format("{}/tree/{}?recursive=true&expand=false", api, revision.commit);
    for (int page = 0; !url.empty(); ++page) {
      if (page == most_pages) {
        throw NetworkError("{} has too many files to list; download the one you need by hand",
                           name_);
      }
      for (const JsonView& entry : get_json(url, patient).items()) {
        if (entry["type"].text() == "file") {
          revision.files.push_back(read_file(entry));
        }
      }
      url = next_page(http_.header("Link"));
    }
    return revision;
  } catch (const FileError&) {
    throw NetworkError(
        "{} did not answer as a model hub does; check HF_ENDPOINT or MODEL_ENDPOINT, and whether "
        "the network wants "
        "you to log in",
        settings_.endpoint);
  }
}

void RemoteRepository::fetch(const Revision& revision, const RepositoryFile& file,
                             std::uint64_t offset, const HttpClient::Sink& sink) {
  const std::string url = fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, name_,
                                      revision.commit, escape_path(file.path));
  check(http_.get(url, offset, sink), fmt::format("{}/{}", name_, file.path));
}

JsonView RemoteRepository::get_json(const std::string& url, bool patient) {
  std::string body;
  const auto append = [&](std::uint64_t /*position*/, std::string_view bytes) {
    if (body.size() > longest_answer) {
      throw NetworkError("the list of files in {} has no end; check HF_ENDPOINT or MODEL_ENDPOINT",
                         name_);
    }
    body += bytes;
  };
  for (Retries retries(patient ? Retries::usual_patience : short_wait);; body.clear()) {
    try {
      check(http_.get(url, 0, append), name_);
      return JsonView::parse(fmt::format("the hub's list of {}", name_), body);
    } catch (const TransientError& error) {
      if (!patient && error.retry_after.count() == 0) {
        throw;
      }
      retries.wait_after(error);
    }
  }
}

void RemoteRepository::throw_gated() const {
  throw NetworkError("{} is gated; accept its terms at {}/{}, and {}", name_, settings_.endpoint,
                     name_,
                     settings_.token.empty() ? "give your token with -hft or HF_TOKEN"
                                             : "check that your token may read it");
}

void RemoteRepository::check(long status, std::string_view subject) const {
  if (status == 200 || status == 206) {
    return;
  }
  const std::string code = http_.header("X-Error-Code");
  if (code == "GatedRepo") {
    throw_gated();
  }
  // Without a token, the hub answers 401 for a private repository and a missing one alike.
  if (status == 404 || code == "RepoNotFound" || (status == 401 && settings_.token.empty())) {
    throw NetworkError(
        "{} is not on {}; check the name or, if it is private, give a token with -hft or HF_TOKEN",
        subject, settings_.endpoint);
  }
  if (status == 401) {
    throw NetworkError("{} rejected the token for {}; give a valid one with -hft or HF_TOKEN",
                       settings_.endpoint, subject);
  }
  if (status == 408 || status == 429 || status >= 500) {
    const std::chrono::seconds wait = http_.retry_after();
    TransientError error("{} is busy or down (HTTP {} for {}); try again {}", settings_.endpoint,
                         status, subject,
                         wait.count() > 0 ? fmt::format("in {} s", wait.count()) : "later");
    error.retry_after = wait;
    throw TransientError(error);
  }
  const std::string message = http_.header("X-Error-Message");
  throw NetworkError("{} refused {} with HTTP {}: {}; check your access to it, and any proxy",
                     settings_.endpoint, subject, status,
                     quote(trim(message.empty() ? http_.error_body() : message)));
}

}  // namespace kamerton::hub
