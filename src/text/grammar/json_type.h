#pragma once

#include <nlohmann/json_fwd.hpp>

namespace kamerton::grammar {

using Json = nlohmann::ordered_json;

/// A set of JSON's types, with numbers parted into integers and the rest.
using Types = unsigned;
namespace type {
inline constexpr Types null = 1;
inline constexpr Types boolean = 2;
inline constexpr Types integer = 4;
inline constexpr Types fraction = 8;
inline constexpr Types number = integer | fraction;
inline constexpr Types string = 16;
inline constexpr Types array = 32;
inline constexpr Types object = 64;
inline constexpr Types any = 127;
}  // namespace type

Types type_of(const Json& value);

}  // namespace kamerton::grammar
