# Run as a script. Writes OUTPUT, a source file that implements base/build_id.h from VERSION,
# COMPILER and a hash of the files in HEADERS.

set(digests "")
foreach(header IN LISTS HEADERS)
  file(SHA256 "${header}" digest)
  string(APPEND digests "${digest}")
endforeach()
string(SHA256 digest "${digests}")
string(SUBSTRING "${digest}" 0 12 digest)

file(WRITE "${OUTPUT}" "#include \"base/build_id.h\"

const char* kamerton::version() {
  return \"${VERSION}\";
}

const char* kamerton::build_id() {
  return \"${VERSION}-${COMPILER}-${digest}\";
}
")
