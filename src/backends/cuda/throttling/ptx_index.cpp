#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "backends/cuda/throttling/ptx.h"
#include "base/error.h"

namespace kamerton::cuda {
namespace {

/// Each compilation names anonymous namespaces differently, and demangling leaves that out.
std::string demangle(const std::string& symbol) {
  const std::unique_ptr<char, decltype(&std::free)> name(
      abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr), std::free);
  KAMERTON_ASSERT(name != nullptr);
  return name.get();
}

/// The length of a function, up to the brace that closes its body.
std::size_t function_length(std::string_view text) {
  int depth = 0;
  for (std::size_t index = 0; index < text.size(); ++index) {
    if (text[index] == '{') {
      ++depth;
    } else if (text[index] == '}' && --depth == 0) {
      return index + 1;
    }
  }
  throw InternalError("the module's PTX is cut short");
}

}  // namespace

PtxIndex::PtxIndex(std::string_view ptx) {
  constexpr std::string_view entry_keyword = ".entry ";
  while (!ptx.empty()) {
    std::string_view text = ptx.substr(0, std::min(ptx.find('\n'), ptx.size()) + 1);
    if (text.starts_with(".version")) {
      declarations_.emplace_back();
    }
    if (const std::size_t keyword = text.find(entry_keyword);
        text.starts_with('.') && keyword != std::string_view::npos) {
      const std::string_view rest = text.substr(keyword + entry_keyword.size());
      const std::string symbol(rest.substr(0, rest.find('(')));
      text = ptx.substr(0, function_length(ptx));
      const Entry entry{symbol, declarations_.size() - 1, text.substr(keyword)};
      KAMERTON_ASSERT(entries_.try_emplace(demangle(symbol), entry).second);
    } else if (!declarations_.empty()) {
      declarations_.back() += text;
    }
    ptx.remove_prefix(text.size());
  }
}

PtxIndex::Kernel PtxIndex::extract(const std::string& symbol) const {
  const auto found = entries_.find(demangle(symbol));
  if (found == entries_.end()) {
    throw InternalError("the module has no PTX for {}", demangle(symbol));
  }
  const Entry& entry = found->second;
  return {entry.symbol, fmt::format("{}\n.visible {}\n", declarations_[entry.file], entry.text)};
}

std::vector<std::string> PtxIndex::symbols() const {
  std::vector<std::string> symbols;
  symbols.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) {
    symbols.push_back(entry.symbol);
  }
  return symbols;
}

}  // namespace kamerton::cuda
