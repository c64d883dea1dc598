#include "hub/download/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <exception>
#include <optional>

#include "formats/diagnosis.h"
#include "hub/names.h"

namespace kamerton::hub {
namespace {

constexpr int most_redirects = 10;
constexpr std::size_t longest_error_body = 1024;
constexpr long receive_buffer_bytes = 512L * 1024;

/// "https://example.org:443". Also what messages show of a URL, as the rest may be a signature.
std::string origin_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  const bool valid = curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) == CURLUE_OK;
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    if (!valid || curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT) != CURLUE_OK) {
      throw NetworkError("{} is not a web address; check HF_ENDPOINT or MODEL_ENDPOINT",
                         quote(url));
    }
    return std::string(std::unique_ptr<char, void (*)(void*)>(text, curl_free).get());
  };
  return fmt::format("{}://{}:{}", part(CURLUPART_SCHEME), part(CURLUPART_HOST),
                     part(CURLUPART_PORT));
}

CURL* new_handle() {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* handle = started == CURLE_OK ? curl_easy_init() : nullptr;
  if (handle == nullptr) {
    throw NetworkError("libcurl failed to start; check its installation");
  }
  return handle;
}

[[noreturn]] void throw_failure(CURLcode code, const std::string& url, std::string_view detail) {
  const std::string_view cause = detail.empty() ? curl_easy_strerror(code) : detail;
  switch (code) {
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_RECV_ERROR:
    case CURLE_SEND_ERROR:
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM:
      throw TransientError("lost the connection to {}: {}; check the network and try again",
                           origin_of(url), cause);
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      throw NetworkError("cannot trust {}: {}; install ca-certificates, or set CURL_CA_BUNDLE",
                         origin_of(url), cause);
    default:
      throw NetworkError(
          "cannot reach {}: {}; check the network, any proxy and HF_ENDPOINT or MODEL_ENDPOINT",
          origin_of(url), cause);
  }
}

}  // namespace

/// One response's body on its way to the sink.
struct HttpClient::Transfer {
  HttpClient& client;
  const Sink& sink;
  std::optional<std::uint64_t> position;
  std::exception_ptr failure;  ///< An exception must not unwind through libcurl.

  static std::size_t receive(char* data, std::size_t size, std::size_t count, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    try {
      transfer.take({data, size * count});
      return size * count;
    } catch (...) {
      transfer.failure = std::current_exception();
      return 0;
    }
  }

  static std::size_t receive_header(char* data, std::size_t size, std::size_t count, void* self) {
    const std::string_view line(data, size * count);
    if (const std::size_t colon = line.find(':'); colon != std::string_view::npos) {
      static_cast<Transfer*>(self)->client.headers_[upper_case(line.substr(0, colon))] =
          trim(line.substr(colon + 1));
    }
    return line.size();
  }

  void take(std::string_view bytes) {
    const long status = client.status();
    if (status != 200 && status != 206) {
      client.error_body_ += bytes.substr(0, longest_error_body - client.error_body_.size());
      return;
    }
    if (!position) {
      position = status == 206 ? range_start() : 0;
    }
    sink(*position, bytes);
    *position += bytes.size();
  }

  /// Reads "bytes 100-199/200".
  [[nodiscard]] std::uint64_t range_start() const {
    constexpr std::string_view unit = "bytes ";
    const std::string range = client.header("Content-Range");
    std::uint64_t start = 0;
    if (!range.starts_with(unit) ||
        std::from_chars(range.data() + unit.size(), range.data() + range.size(), start).ec !=
            std::errc()) {
      throw NetworkError(
          "the server sent the malformed range {}; check any proxy and HF_ENDPOINT or "
          "MODEL_ENDPOINT",
          quote(range));
    }
    return start;
  }
};

HttpClient::HttpClient(const Settings& settings)
    : settings_(settings), handle_(new_handle(), curl_easy_cleanup) {
  CURL* handle = handle_.get();
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "kamerton/" KAMERTON_VERSION);
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, settings.stall_seconds);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, settings.stall_seconds);
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, receive_buffer_bytes);
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, &Transfer::receive);
  curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, &Transfer::receive_header);
  if (!settings.certificates.empty()) {
    curl_easy_setopt(handle, CURLOPT_CAINFO, settings.certificates.c_str());
  }
}

long HttpClient::get(std::string url, std::uint64_t offset, const Sink& sink) {
  for (int redirects = 0; redirects <= most_redirects; ++redirects) {
    const long answer = get_once(url, offset, sink);
    const char* target = nullptr;
    curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &target);
    if (answer / 100 != 3 || target == nullptr) {
      return answer;
    }
    url = target;
  }
  throw NetworkError("{} redirects without end; check any proxy and HF_ENDPOINT or MODEL_ENDPOINT",
                     origin_of(url));
}

long HttpClient::get_once(const std::string& url, std::uint64_t offset, const Sink& sink) {
  const bool may_be_plain = settings_.endpoint.starts_with("http://");
  if (!url.starts_with("https://") && !(may_be_plain && url.starts_with("http://"))) {
    throw NetworkError(
        "{} points to {}, which is not HTTPS; check any proxy and HF_ENDPOINT or MODEL_ENDPOINT",
        settings_.endpoint, quote(url.substr(0, url.find('?'))));
  }
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl_slist_free_all);
  if (!settings_.token.empty() &&
      upper_case(origin_of(url)) == upper_case(origin_of(settings_.endpoint))) {
    headers.reset(curl_slist_append(nullptr, ("Authorization: Bearer " + settings_.token).c_str()));
  }
  const std::string range = fmt::format("{}-", offset);
  std::array<char, CURL_ERROR_SIZE> detail{};
  Transfer transfer{*this, sink};
  headers_.clear();
  error_body_.clear();

  CURL* handle = handle_.get();
  curl_easy_setopt(handle, CURLOPT_URL, url.c_str());
  curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(handle, CURLOPT_RANGE, offset > 0 ? range.c_str() : nullptr);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(handle, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, detail.data());
  const CURLcode code = curl_easy_perform(handle);
  curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, nullptr);
  curl_easy_setopt(handle, CURLOPT_HTTPHEADER, nullptr);
  if (transfer.failure) {
    std::rethrow_exception(transfer.failure);
  }
  if (code != CURLE_OK) {
    throw_failure(code, url, detail.data());
  }
  return status();
}

long HttpClient::status() const {
  long status = 0;
  curl_easy_getinfo(handle_.get(), CURLINFO_RESPONSE_CODE, &status);
  return status;
}

std::string HttpClient::header(std::string_view name) const {
  const auto found = headers_.find(upper_case(name));
  return found == headers_.end() ? "" : found->second;
}

std::chrono::seconds HttpClient::retry_after() const {
  curl_off_t seconds = 0;
  curl_easy_getinfo(handle_.get(), CURLINFO_RETRY_AFTER, &seconds);
  // Hugging Face may give only the time until its limit is reset, as in `"api";r=0;t=55`.
  const std::string limit = header("RateLimit");
  if (const std::size_t at = limit.find(";t=");
      status() == 429 && header("Retry-After").empty() && at != std::string::npos) {
    std::from_chars(limit.data() + at + 3, limit.data() + limit.size(), seconds);
  }
  return std::chrono::seconds(std::max<curl_off_t>(seconds, 0));
}

std::string escape_path(std::string_view path) {
  std::string escaped;
  for (const char letter : path) {
    if (is_alphanumeric(letter) ||
        std::string_view("-._~/").find(letter) != std::string_view::npos) {
      escaped += letter;
    } else {
      escaped += fmt::format("%{:02X}", static_cast<unsigned char>(letter));
    }
  }
  return escaped;
}

}  // namespace kamerton::hub
