#include "backends/gpu/settings.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string>

#include "backends/gpu/intel.h"

namespace kamerton::gpu {
namespace {

constexpr std::array<std::string_view, 5> vector_names{"portable", "subgroups", "images",
                                                       "block_reads", "dots"};
constexpr std::array<std::string_view, 7> prompt_names{"floats", "bytes",  "halves",  "xmx8",
                                                       "xmx16",  "images", "matrices"};

constexpr int adreno_lanes = 64;
constexpr int arc_lanes = 16;
/// An image this large holds the rounded input of any usual step.
constexpr std::size_t step_texels = std::size_t{1} << 24U;

bool has_subgroups_of(const Traits& device, int size) {
  return std::ranges::count(device.subgroup_sizes, size) > 0;
}

/// Whether a panel of that many rows fits a work-group, in its fewest slices.
bool fits(const Traits& device, int panel_rows) {
  return device.largest_work_group >= std::size_t{4} * panel_rows;
}

bool offers(const Traits& device, VectorKernel kernel) {
  switch (kernel) {
    case VectorKernel::subgroups:
      return fits(device, adreno_lanes) &&
             (device.has("cl_khr_subgroups") || device.has("__opencl_c_subgroups"));
    case VectorKernel::images:
      return fits(device, adreno_lanes) && has_subgroups_of(device, adreno_lanes) &&
             device.largest_image > 0;
    case VectorKernel::block_reads:
      return device.has("cl_intel_subgroups") && has_subgroups_of(device, arc_lanes);
    case VectorKernel::dots:
      // The lanes that round a run of the input must be in one subgroup.
      return device.integer_dots && device.subgroup_sizes[0] >= 8;
    default:
      return true;
  }
}

/// The engine works in the device's smallest subgroup. A CPU runs a model of it, so it is tested.
bool offers_xmx(const Traits& device, int size) {
  return device.has("cl_khr_fp16") && has_subgroups_of(device, size) &&
         (!device.is_gpu ||
          (device.has(intel::xmx) && std::ranges::min(device.subgroup_sizes) == size));
}

bool offers(const Traits& device, PromptKernel kernel) {
  switch (kernel) {
    case PromptKernel::bytes:
      return device.has("cl_khr_integer_dot_product") || offers(device, VectorKernel::dots);
    case PromptKernel::halves:
      return device.has("cl_khr_fp16");
    case PromptKernel::xmx8:
      return offers_xmx(device, 8);
    case PromptKernel::xmx16:
      return offers_xmx(device, 16);
    case PromptKernel::images:
      return device.has("cl_khr_fp16") && device.largest_image >= step_texels;
    case PromptKernel::matrices:
      return device.matrices.has_value();
    default:
      return true;
  }
}

/// The kernels that were written for a GPU, best first.
struct OwnKernels {
  std::vector<VectorKernel> vector;
  std::vector<PromptKernel> prompt;
};

OwnKernels kernels_for(const Traits& device) {
  if (device.language == Language::glsl) {
    return {{VectorKernel::dots}, {PromptKernel::matrices, PromptKernel::bytes}};
  }
  if (device.has("cl_qcom_reqd_sub_group_size")) {
    return {{VectorKernel::images}, {PromptKernel::images, PromptKernel::halves}};
  }
  if (device.is_gpu && device.vendor_id == intel::vendor_id) {
    return {{VectorKernel::block_reads},
            {PromptKernel::xmx16, PromptKernel::xmx8, PromptKernel::bytes, PromptKernel::halves}};
  }
  return {};
}

/// The device's `own` come first. One can be the default because each program must give a known
/// answer before it is used, and gives way to the portable one if it does not.
template <typename Kind>
std::vector<std::string> on_offer(const Traits& device, std::span<const std::string_view> names,
                                  std::vector<Kind> own) {
  for (std::size_t index = 0; index < names.size(); ++index) {
    if (std::ranges::count(own, static_cast<Kind>(index)) == 0) {
      own.push_back(static_cast<Kind>(index));
    }
  }
  std::vector<std::string> offered;
  for (const Kind kind : own) {
    if (offers(device, kind)) {
      offered.emplace_back(name_of(kind));
    }
  }
  return offered;
}

template <typename Kind>
Kind named(std::string_view name, std::span<const std::string_view> names) {
  return static_cast<Kind>(std::ranges::find(names, name) - names.begin());
}

/// Level Zero runs OpenCL's kernels, and has its choices.
std::string name_for(const Traits& device, std::string_view choice) {
  return fmt::format("{}.{}", device.language == Language::glsl ? "vulkan" : "opencl", choice);
}

Choice vector_choice(const Traits& device) {
  return {name_for(device, "vector_kernel"), "The product for a few tokens",
          on_offer(device, vector_names, kernels_for(device).vector), Course::decode};
}

Choice prompt_choice(const Traits& device) {
  return {name_for(device, "prompt_kernel"), "The arithmetic of the product for many tokens",
          on_offer(device, prompt_names, kernels_for(device).prompt), Course::prompt};
}

Choice panel_choice(const Traits& device) {
  Choice choice{name_for(device, "panel_rows"),
                "The rows side by side in the portable product for a few tokens",
                {"32", "16"},
                Course::decode};
  if (fits(device, 64) && device.language == Language::opencl_c) {
    choice.candidates.emplace_back("64");
  }
  return choice;
}

Choice lanes_choice(const Traits& device) {
  Choice choice{name_for(device, "unit_lanes"),
                "The work-items that such a product gives each compute unit",
                {"1024", "2048", "256"},
                Course::decode};
  if (!device.is_gpu) {
    choice.candidates.insert(choice.candidates.begin(), "1");
  }
  return choice;
}

Choice ahead_choice(const Traits& device) {
  return {name_for(device, "words_ahead"),
          "The words of weights that each of them keeps in flight",
          {"8", "16", "4"},
          Course::decode};
}

Choice matmul_choice(const Traits& device) {
  return {name_for(device, "matmul_from"),
          "The fewest tokens of a prompt that take the tiled product",
          device.matrices ? std::vector<std::string>{"9", "5", "17"}
                          : std::vector<std::string>{"17", "9", "33"},
          Course::small_batches};
}

Choice splits_choice(const Traits& device) {
  return {name_for(device, "attention_splits"),
          "The most work-groups that share a KV head's pages in generation",
          {"32", "1", "8", "128"},
          Course::long_decode};
}

Choice piece_choice(const Traits& device) {
  return {name_for(device, "piece_kib"),
          "The most that one buffer holds of a matrix",
          {"device", "16"}};
}

/// The kernels that use subgroups have a layout of their own.
void fit_to_subgroups(Settings& settings, const Traits& device) {
  if (settings.vector_kernel == VectorKernel::subgroups) {
    settings.panel_rows = adreno_lanes;
    // Left to itself, Adreno would take a full wave, which is wider than the panel.
    for (const int size : {adreno_lanes, arc_lanes}) {
      settings.subgroup_size = has_subgroups_of(device, size) ? size : settings.subgroup_size;
    }
  } else if (settings.vector_kernel == VectorKernel::images) {
    settings.panel_rows = settings.subgroup_size = adreno_lanes;
    settings.piece_bytes =
        std::min(settings.piece_bytes, device.largest_image * Image::texel_bytes);
  } else if (settings.vector_kernel == VectorKernel::dots) {
    settings.panel_rows = std::min(settings.panel_rows, device.subgroup_sizes[0]);
  } else if (settings.vector_kernel == VectorKernel::block_reads) {
    settings.panel_rows = settings.subgroup_size = arc_lanes;
  }
}

}  // namespace

std::string_view name_of(VectorKernel kernel) {
  return vector_names[static_cast<int>(kernel)];
}

std::string_view name_of(PromptKernel kernel) {
  return prompt_names[static_cast<int>(kernel)];
}

bool takes_rounded_rows(PromptKernel kernel) {
  return kernel == PromptKernel::xmx8 || kernel == PromptKernel::xmx16 ||
         kernel == PromptKernel::images || kernel == PromptKernel::matrices;
}

std::vector<Choice> list_choices(const Context& context) {
  const Traits& device = context.traits();
  return {vector_choice(device), prompt_choice(device), lanes_choice(device),
          panel_choice(device),  ahead_choice(device),  matmul_choice(device),
          splits_choice(device), piece_choice(device)};
}

Settings resolve_settings(const Context& context, const Picks& picks) {
  const Traits& device = context.traits();
  Settings settings{
      .vector_kernel = named<VectorKernel>(picks.get(vector_choice(device)), vector_names),
      .prompt_kernel = named<PromptKernel>(picks.get(prompt_choice(device)), prompt_names),
      .panel_rows = picks.get_number(panel_choice(device)),
      .device_lanes = device.compute_units * picks.get_number(lanes_choice(device)),
      .words_ahead = picks.get_number(ahead_choice(device)),
      .matmul_from = picks.get_number(matmul_choice(device)),
      .attention_splits = picks.get_number(splits_choice(device)),
      .piece_bytes = picks.get(piece_choice(device)) == "device"
                         ? context.largest_buffer()
                         : std::size_t{1024} * picks.get_number(piece_choice(device))};
  fit_to_subgroups(settings, device);
  return settings;
}

}  // namespace kamerton::gpu
