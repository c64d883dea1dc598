#include "backends/gpu/design.h"

#include <fmt/format.h>

#include "backends/gpu/layout.h"

namespace kamerton::gpu {

Recipe product_recipe(WeightFormat format, const Settings& settings,
                      std::initializer_list<std::string_view> files) {
  Recipe recipe = weights_recipe(format, settings);
  recipe.files.emplace_back("product.cl");
  recipe.files.insert(recipe.files.end(), files);
  return recipe;
}

Design vector_design(WeightFormat format, const Settings& settings, int tokens, int slices,
                     std::initializer_list<std::string_view> files, const char* function) {
  Design design{.recipe = product_recipe(format, settings, files),
                .function = function,
                .group_rows = settings.panel_rows,
                .group_tokens = tokens,
                .name = fmt::format("the {} kernel for {} ({} tokens in {} slices)",
                                    name_of(settings.vector_kernel), format_info(format).name,
                                    tokens, slices)};
  design.recipe.macros.insert({{"TOKENS", tokens}, {"SLICES", slices}});
  design.recipe.strict = true;
  return design;
}

}  // namespace kamerton::gpu
