#include "cli/load_flags.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "backends/offload_request.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/values.h"

namespace kamerton::cli {
namespace {

constexpr int max_threads = 1024;

WeightFormat parse_cache_format(const std::string& value) {
  const auto format = find_weight_format(value);
  if (format != WeightFormat::f16 && format != WeightFormat::q8_0 && format != WeightFormat::q4_0) {
    throw ArgumentError("it must be one of: f16, q8_0, q4_0");
  }
  return *format;
}

/// As in llama.cpp, -1 and 0 leave the choice to the program.
int parse_threads(const std::string& value) {
  return static_cast<int>(std::max<std::int64_t>(parse_integer(value, -1, max_threads), 0));
}

void set_devices(LoadSettings& settings, const std::string& value) {
  settings.engine.devices.clear();
  if (value != "auto") {
    settings.engine.devices = split(value == "none" ? "CPU" : value, ",/");
  }
}

void set_gpu_layers(LoadSettings& settings, const std::string& value) {
  if (value == "auto" || value == "-1") {
    settings.engine.gpu_layers.reset();
  } else {
    settings.engine.gpu_layers = value == "all" ? all_layers : parse_int(value, 0);
  }
}

void set_npu_layers(LoadSettings& settings, const std::string& value) {
  const auto count = [&] { return value == "all" ? all_layers : parse_int(value, 0); };
  settings.engine.stage.picks.set(OffloadRequest::layers_pick,
                                  value == "auto" ? value : std::to_string(count()));
}

void set_npu_min_tokens(LoadSettings& settings, const std::string& value) {
  settings.engine.stage.picks.set(OffloadRequest::min_tokens_pick,
                                  std::to_string(parse_int(value, 1)));
}

void set_tensor_split(LoadSettings& settings, const std::string& value) {
  std::vector<double> shares;
  for (const std::string& share : split(value, ",/;")) {
    shares.push_back(parse_float(share, 0, 1e15F));
  }
  // As in llama.cpp, shares that are all 0 leave the split to the program.
  settings.engine.tensor_split = std::ranges::max(shares) > 0 ? shares : std::vector<double>();
}

void set_load_mode(LoadSettings& settings, const std::string& value) {
  const bool mapped = value == "auto" || value == "mmap" || value == "mmap+mlock";
  if (!mapped && value != "none" && value != "mlock") {
    throw ArgumentError("it must be one of: auto, none, mmap, mlock, mmap+mlock");
  }
  settings.engine.stage.copy_weights = !mapped;
  settings.engine.stage.lock_memory = value.ends_with("mlock");
}

void check_flash_attention(LoadSettings& /*settings*/, const std::string& value) {
  static bool told = false;
  if (value != "auto" && !parse_bool(value) && !std::exchange(told, true)) {
    log::info("-fa {} has no effect: attention is always flash attention", value);
  }
}

void set_rope_scaling(LoadSettings& settings, const std::string& value) {
  settings.rope.scaling = find_rope_scaling(value);
  if (!settings.rope.scaling) {
    throw ArgumentError("it must be one of: none, linear, yarn");
  }
}

void add_rope_flags(Flags& flags, LoadSettings& settings) {
  RopeOverrides& rope = settings.rope;
  flags.add({"--rope-scaling", "KIND", "none, linear or yarn (default: the model's)"},
            [&](const auto& value) { set_rope_scaling(settings, value); });
  flags.add({"--rope-scale", "X", "Stretch the context by this factor"},
            [&](const auto& value) { rope.factor = parse_positive(value); });
  flags.add({"--rope-freq-scale", "X", "The inverse of --rope-scale"},
            [&](const auto& value) { rope.factor = 1 / parse_positive(value); });
  flags.add({"--rope-freq-base", "X", "RoPE's base (default: the model's)"},
            [&](const auto& value) { rope.base = parse_float(value, 2, 1e15F); });
  flags.add({"--yarn-orig-ctx", "N", "The context before YaRN (default: the model's)"},
            [&](const auto& value) {
              const int context = parse_int(value, 0);
              rope.original_context = context > 0 ? std::optional(context) : std::nullopt;
            });
}

}  // namespace

std::span<const LoadFlag> load_flags() {
  using Settings = LoadSettings;
  using Value = const std::string&;
  static const std::vector<LoadFlag> flags{
      {{"-dev,--device", "NAMES", "Devices to run on (default: a GPU, if there is one)"},
       set_devices},
      {{"-ngl,--n-gpu-layers,--gpu-layers", "N", "Layers to offload, all, or auto: all that fit"},
       set_gpu_layers},
      {{"-ncmoe,--n-cpu-moe", "N", "Keep the experts of the first N layers on the CPU"},
       [](Settings& to, Value value) { to.engine.cpu_expert_layers = parse_int(value, 0); }},
      {{"-fitt,--fit-target", "N", "MiB that -ngl auto leaves free on each GPU (default: 512)"},
       [](Settings& to, Value value) {
         to.engine.fit_margin = static_cast<std::uint64_t>(parse_int(value, 0)) << 20U;
       }},
      {{"-nopo,--no-op-offload", "0|1", "Never send the CPU's weights to a GPU for prompts", "1"},
       [](Settings& to, Value value) { to.engine.stream = !parse_bool(value); }},
      {{"--op-offload-rows", "N", "The fewest tokens that a matrix is sent for (default: 32)"},
       [](Settings& to, Value value) { to.engine.stream_rows = parse_int(value, 1); }},
      {{"-sm,--split-mode", "MODE", "layer, or none to use one GPU (default: layer)"},
       [](Settings& to, Value value) {
         to.engine.split = parse_word(value, {"none", "layer"}) == 1;
       }},
      {{"-ts,--tensor-split", "SHARES", "Each GPU's share of the layers: 3/1"}, set_tensor_split},
      {{"-mg,--main-gpu", "N", "The GPU to prefer (default: 0)"},
       [](Settings& to, Value value) { to.engine.main_device = parse_int(value, 0); }},
      {{"--xdna-offload-layers", "N", "Layers whose products go to an AMD NPU, all, or auto"},
       set_npu_layers},
      {{"--xdna-min-tokens", "N", "The smallest batch for the NPU (default: half a tile)"},
       set_npu_min_tokens},
      {{"-t,--threads", "N", "CPU threads (default: one per core)"},
       [](Settings& to, Value value) { to.engine.stage.threads.decode = parse_threads(value); }},
      {{"-tb,--threads-batch", "N", "CPU threads for prompts (default: -t)"},
       [](Settings& to, Value value) { to.engine.stage.threads.prefill = parse_threads(value); }},
      {{"-C,--cpu-mask", "MASK", "The CPUs to run on, in hexadecimal"},
       [](Settings& to, Value value) { to.engine.stage.threads.cpus = parse_cpu_mask(value); }},
      {{"-Cr,--cpu-range", "FIRST-LAST", "The CPUs to run on, as a range"},
       [](Settings& to, Value value) { to.engine.stage.threads.cpus = parse_cpu_range(value); }},
      {{"--cpu-strict", "0|1", "Pin each thread to one CPU", "1"},
       [](Settings& to, Value value) { to.engine.stage.threads.strict = parse_bool(value); }},
      {{"-mmp,--mmap", "0|1", "", "1"},
       [](Settings& to, Value value) { to.engine.stage.copy_weights = !parse_bool(value); }},
      {{"-lm,--load-mode", "MODE", "mmap (default), none to copy, mlock, or mmap+mlock"},
       set_load_mode},
      {{"-ctk,--cache-type-k", "TYPE", "Cached keys: f16 (default), q8_0 or q4_0"},
       [](Settings& to, Value value) { to.engine.stage.cache.keys = parse_cache_format(value); }},
      {{"-ctv,--cache-type-v", "TYPE", "Cached values: f16 (default), q8_0 or q4_0"},
       [](Settings& to, Value value) { to.engine.stage.cache.values = parse_cache_format(value); }},
      {{"-ub,--ubatch-size", "N", "Tokens in one step (default: 512 on a CPU, 2048 on a GPU)"},
       [](Settings& to, Value value) { to.engine.step_rows = parse_int(value, 1); },
       false},
      {{"-b,--batch-size", "N", "An upper bound on -ub"},
       [](Settings& to, Value value) { to.engine.batch_rows = parse_int(value, 1); },
       false},
      {{"-fa,--flash-attn", "on|off|auto", "", "on"}, check_flash_attention, false},
  };
  return flags;
}

void add_common_switches(Flags& flags, LoadSettings& settings) {
  StageOptions& stage = settings.engine.stage;
  flags.add_switch("--no-mmap", "Copy the weights out of the file", stage.copy_weights);
  flags.add_switch("--mlock", "Keep the model out of swap", stage.lock_memory);
  settings.engine.tune = environment_variable("KAMERTON_NO_TUNE") != "1";
  flags.add_switch("--no-tune", "Use the default kernels, with no race and no profile",
                   settings.engine.tune, false);
  flags.add_switch("--list-devices", "Do what `kamerton devices` does", settings.list_devices);
}

void add_choice_flag(Flags& flags, LoadSettings& settings) {
  flags.add({"--set", "NAME=VALUE", "Force one of the choices that `kamerton devices` lists"},
            [&](const auto& value) { settings.engine.stage.picks.parse(value); });
}

void add_load_switches(Flags& flags, LoadSettings& settings) {
  add_common_switches(flags, settings);
  flags.add({"-cmoe,--cpu-moe", "", "Keep every layer's experts on the CPU"},
            [&](const auto& /*value*/) { settings.engine.cpu_expert_layers = all_layers; });
  flags.add_switch("--op-offload", "", settings.engine.stream);
  add_rope_flags(flags, settings);

  flags.add_inert("--poll", "N", "threads spin briefly, then sleep");
  flags.add_inert("--prio", "N", "start the program under `nice` instead");
  flags.add_refused("-nkvo,--no-kv-offload", "a layer's cache stays on its device; lower -ngl");
  flags.add_refused("-ot,--override-tensor",
                    "layers and experts are placed whole; use -ngl and -ncmoe");
  flags.add_refused("--numa", "start the program under `numactl` instead");
  flags.add_refused("--lora", "merge the adapter into the model first");
}

void warn_if_untrained(int context, int trained_context, const LoadSettings& settings) {
  if (context > trained_context && !settings.rope.factor) {
    log::warning("the model is sound for a context of {}, not {}; lower -c, or see --rope-scale",
                 trained_context, context);
  }
}

void add_load_flags(Flags& flags, LoadSettings& settings) {
  flags.section("Devices and memory");
  for (const LoadFlag& flag : load_flags()) {
    flags.add(flag.syntax, [&](const auto& value) { flag.apply(settings, value); });
  }
  add_choice_flag(flags, settings);
  add_load_switches(flags, settings);
}

}  // namespace kamerton::cli
