#include "backends/gpu/context.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <chrono>

#include <thread>

#include "backends/gpu/binary_cache.h"
#include "backends/gpu/sources.h"
#include "base/build_id.h"
#include "base/error.h"
#include "base/log.h"
#include "base/parallel_for.h"
#include "base/units.h"

namespace kamerton::gpu {
namespace {

std::uint64_t next_serial() {
  static std::atomic<std::uint64_t> last = 0;
  return ++last;
}

/// Adds its lifetime to a count of seconds, which no other thread may change meanwhile.
class Stopwatch {
 public:
  explicit Stopwatch(std::atomic<double>& seconds) : seconds_(seconds) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() {
    seconds_ = seconds_ + std::chrono::duration<double>(Clock::now() - start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::atomic<double>& seconds_;
  Clock::time_point start_ = Clock::now();
};

std::string version_name(int language_version) {
  return fmt::format("{}.{}", language_version / 100, language_version / 10 % 10);
}

std::vector<std::string_view> prelude_of(Language language) {
  if (language == Language::glsl) {
    return {"dialect.glsl", "builtins.glsl",   "packed_layout.h",
            "shared.h",     "reductions.glsl", "common.cl"};
  }
  return {"packed_layout.h", "dialect.cl", "shared.h", "reductions.cl", "common.cl"};
}

std::string macros_of(const Traits& device, const KernelRequest& request) {
  const auto& [recipe, name] = request;
  std::string macros;
  for (const auto& [macro, value] : recipe.macros) {
    macros += fmt::format("#define {} ({})\n", macro, value);
  }
  if (recipe.strict) {
    // A device that cannot fuse emulates `fma` slowly, and has only one way to round `mad`.
    macros += fmt::format("#pragma OPENCL FP_CONTRACT OFF\n#define MULTIPLY_ADD {}\n",
                          device.fuses ? "fma" : "mad");
  }
  return macros;
}

std::string_view entry_of(const Traits& device, const KernelRequest& request) {
  return device.language == Language::glsl ? request.name : "";
}

/// Requests with one key share a program.
std::string key_of(const Traits& device, const KernelRequest& request) {
  return fmt::format("{}{} {} {}", macros_of(device, request), fmt::join(request.recipe.files, " "),
                     request.recipe.language_version, entry_of(device, request));
}

Source assemble(const Traits& device, const KernelRequest& request) {
  const Recipe& recipe = request.recipe;
  std::vector<std::string_view> files = prelude_of(device.language);
  files.insert(files.end(), recipe.files.begin(), recipe.files.end());
  Source source{files.back(), macros_of(device, request),
                fmt::format("-cl-std=CL{}{} -w", version_name(recipe.language_version),
                            recipe.strict ? "" : " -cl-mad-enable"),
                entry_of(device, request), recipe.strict};
  for (const std::string_view file : files) {
    source.text += fmt::format("#line 1 \"{}\"\n{}", file, source_of(file));
  }
  return source;
}

}  // namespace

void use_matrices(Recipe& recipe, const Traits& device) {
  const auto [m, n, k] = device.matrices.value();
  recipe.macros.insert({{"MATRIX_M", m}, {"MATRIX_N", n}, {"MATRIX_K", k}});
}

Memory::Memory(Handle handle) : handle_(std::move(handle)), serial_(next_serial()) {}

Buffer::Buffer(Handle memory, std::size_t bytes, std::atomic<std::uint64_t>& tally)
    : Memory(std::move(memory)), charge_(&tally, Refund{bytes}) {
  tally += bytes;
}

Buffer Context::allocate(std::size_t bytes) {
  if (bytes == 0) {
    return {};
  }
  if (bytes > largest_buffer()) {
    throw ResourceError("{} allows buffers of {}, and one of {} is needed; lower -c, -ub or -np",
                        traits().name, format_bytes(largest_buffer()), format_bytes(bytes));
  }
  return {launcher_->allocate(bytes), bytes, allocated_};
}

HostBuffer Context::allocate_on_host(std::size_t bytes) {
  HostHandle handle = launcher_->allocate_on_host(bytes);
  return {{std::move(handle.memory), bytes, pinned_}, {handle.bytes, bytes}};
}

Image Context::create_image(const Buffer& buffer) {
  const std::size_t texels = buffer.size() / Image::texel_bytes;
  if (texels > traits().largest_image) {
    throw DeviceError("{} allows images of {} texels, and one of {} is needed", traits().name,
                      traits().largest_image, texels);
  }
  return texels == 0 ? Image() : Image(launcher_->create_image(buffer.get(), texels));
}

Kernel Context::create_kernel(const Recipe& recipe, const char* name) {
  const KernelRequest request{recipe, name};
  prepare_kernels({&request, 1});
  const std::scoped_lock lock(compiling_);
  const Build& build = builds_.at(key_of(traits(), request));
  if (build.failure) {
    std::rethrow_exception(build.failure);
  }
  return Kernel(launcher_->create_function(build.program.get(), name));
}

void Context::prepare_kernels(std::span<const KernelRequest> requests) {
  const std::scoped_lock lock(compiling_);
  const Stopwatch stopwatch(compiling_seconds_);
  std::vector<std::pair<const KernelRequest*, Build*>> missing;
  for (const KernelRequest& request : requests) {
    if (const auto [entry, is_new] = builds_.try_emplace(key_of(traits(), request)); is_new) {
      missing.emplace_back(&request, &entry->second);
    }
  }
  // Vulkan promises that pipelines can be built at once. OpenCL's compilers mostly take a lock.
  const unsigned threads =
      traits().language == Language::glsl ? std::max(1U, std::thread::hardware_concurrency()) : 1;
  parallel_for(static_cast<int>(missing.size()), static_cast<int>(threads), [&](int index) {
    const auto [request, build] = missing[index];
    try {
      build->program = load_or_compile(*request);
    } catch (...) {
      build->failure = std::current_exception();
    }
  });
}

Handle Context::load_or_compile(const KernelRequest& request) {
  const Recipe& recipe = request.recipe;
  const Source source = assemble(traits(), request);
  if (recipe.language_version > traits().language_version) {
    throw DeviceError("{} needs OpenCL C {}, and {} has {}", source.name,
                      version_name(recipe.language_version), traits().name,
                      version_name(traits().language_version));
  }
  const CachedBinary cached(traits().language,
                            fmt::format("{}\n{}\n{}\n{}\n{} {}\n{}", version(), traits().name,
                                        traits().driver, fmt::join(traits().subgroup_sizes, " "),
                                        source.options, source.entry, source.text));
  if (const std::string binary = cached.load(); !binary.empty()) {
    if (Handle program = launcher_->load(binary, source)) {
      return program;
    }
  }
  log::debug("compiling {} for {}", source.name, traits().name);
  Handle program = launcher_->compile(source);
  cached.store(launcher_->binary_of(program.get()));
  return program;
}

}  // namespace kamerton::gpu
