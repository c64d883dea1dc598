# Run as a script. Writes OUTPUT, a source file that implements backends/opencl/sources.h with the
# text of the files in FILES.

set(entries "")
foreach(path IN LISTS FILES)
  cmake_path(GET path FILENAME name)
  file(READ "${path}" text)
  string(APPEND entries "      {\"${name}\", R\"source(${text})source\"},\n")
endforeach()

file(WRITE "${OUTPUT}" "#include \"backends/opencl/sources.h\"

#include <map>

std::string_view kamerton::opencl::source_of(std::string_view file) {
  static const std::map<std::string_view, std::string_view> sources{
${entries}  };
  return sources.at(file);
}
")
