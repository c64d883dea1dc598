// What the vendor's driver needs from its own folder, as Qualcomm's needs libgsl.so.

extern "C" [[gnu::visibility("default")]] const char* vendor_gpu_name() {
  return "Staged GPU";
}
