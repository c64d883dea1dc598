# shellcheck shell=bash
# What scripts/run, scripts/test and scripts/lint share. Each step does nothing once it is done, and
# reports on stderr, so that stdout stays the program's.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Outside the checkout, so that every clone shares it.
tools=${KAMERTON_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/kamerton-tools}
llama_cpp_script=$root/../shared/tools/debian-llama
llama_cpp_build=11669

say() {
  printf '==> %s\n' "$*" >&2
}

fail() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

has() {
  command -v "$1" >/dev/null
}

# timed NAME COMMAND...
timed() {
  local start=$SECONDS
  say "$1"
  "${@:2}"
  say "$1 took $((SECONDS - start)) s"
}

on_debian() {
  grep -qs '^ID=debian' /etc/os-release
}

# Termux, on Android, has no root, no /usr and packages of its own.
in_termux() {
  [[ ${PREFIX:-} == */com.termux*/usr || -n ${TERMUX_VERSION:-} ]] && has pkg
}

# Installs those of the given Debian or Termux packages that are missing. Asks first, if that takes
# sudo and someone can answer.
install_packages() {
  if ! in_termux && ! has apt-get; then
    say "This system has no apt-get. If the next step fails, install its equivalents of: $*"
    return
  fi
  local package missing=()
  for package; do
    if [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) != installed* ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]} > 0)) || return 0

  say "These system packages are missing: ${missing[*]}"
  if in_termux; then
    pkg install -y "${missing[@]}" </dev/null >&2 ||
      fail "the packages could not be installed; run: pkg upgrade && pkg install ${missing[*]}"
    return
  fi
  local remedy="as root, run: apt-get install ${missing[*]}"
  local as_root=(env DEBIAN_FRONTEND=noninteractive)
  if ((EUID != 0)); then
    has sudo || fail "there is no sudo; $remedy"
    if [[ -t 0 && ${CI:-} != true ]]; then
      local answer
      read -r -p "Install them with sudo apt-get? [Y/n] " answer || answer=n
      [[ ${answer:-y} == [Yy]* ]] || fail "nothing was installed; $remedy"
      as_root=(sudo "${as_root[@]}")
    else
      as_root=(sudo --non-interactive "${as_root[@]}")
    fi
  fi
  # One at a time, since apt-get does not wait for its package lists. Standard input may be a
  # prompt for the model, which it must not consume.
  mkdir -p "$tools"
  (
    flock 9
    "${as_root[@]}" apt-get update -qq || say "Using the package lists as they are"
    "${as_root[@]}" apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=900 \
      "${missing[@]}"
  ) 9>"$tools/apt.lock" </dev/null >&2 || fail "the packages could not be installed; $remedy"
}

install_build_packages() {
  if in_termux; then
    install_packages boost boost-headers ca-certificates ccache clang cli11 cmake ffmpeg fmt \
      libcurl libedit libicu libspdlog ninja nlohmann-json opencl-headers openssl pcre2 pkg-config \
      utf8proc xxhash zlib
    return
  fi
  local packages=(
    ca-certificates ccache g++ libavcodec-dev libavformat-dev libcli11-dev libedit-dev libfmt-dev
    libicu-dev libjs-highlight.js libjs-katex libjs-marked libpcre2-dev libshaderc-dev libspdlog-dev
    libssl-dev libswresample-dev libutf8proc-dev libvulkan-dev libxxhash-dev ninja-build
    nlohmann-json3-dev opencl-c-headers pkg-config zlib1g-dev
  )
  # Debian 12's default Boost is too old, and later systems no longer carry 1.81.
  if grep -qs '^VERSION_CODENAME=bookworm' /etc/os-release; then
    packages+=(libboost1.81-dev)
  else
    packages+=(libboost-dev)
  fi
  # A CMake from elsewhere, or libcurl with another TLS library, serves as well.
  has cmake || packages+=(cmake)
  has curl-config || packages+=(libcurl4-openssl-dev)
  install_packages "${packages[@]}"
  # An Intel GPU gets the Level Zero launcher too.
  if grep -qsx 0x8086 /sys/class/drm/renderD*/device/vendor; then
    install_packages libze-dev spirv-tools
  fi
}

# What building the tests needs.
install_test_libraries() {
  install_build_packages
  local packages=(libgmock-dev libgtest-dev librapidcheck-dev)
  [[ $(uname -m) != x86_64 ]] || packages+=(libze-dev spirv-tools)
  install_packages "${packages[@]}"
}

# What the end-to-end tests run.
install_test_programs() {
  local packages=(curl dpkg-dev espeak-ng ffmpeg file fish groff-base runit zsh)
  has micromamba || packages+=(python3-venv)
  if [[ $(uname -m) == x86_64 ]] && ! has ocloc; then
    packages+=(intel-opencl-icd)
  fi
  # The chat page's tests are skipped without it. Ubuntu has Chromium only as a snap.
  if on_debian && ! has chromium && ! has chromium-browser; then
    packages+=(chromium)
  fi
  install_packages "${packages[@]}"
}

# Prints all that the default preset is fitted to: the CPU, the cards, and what builds for them.
describe_machine() {
  grep -s -m 1 '^flags' /proc/cpuinfo || true
  echo "KAMERTON_CUDA=${KAMERTON_CUDA:-AUTO}"
  if has nvidia-smi; then
    nvidia-smi --query-gpu=compute_cap --format=csv,noheader </dev/null 2>&1 || true
    "${CUDACXX:-$(command -v nvcc || echo /usr/local/cuda/bin/nvcc)}" --version 2>&1 || true
    echo "CUDAHOSTCXX=${CUDAHOSTCXX:-}"
  fi
}

# configure_default [CMAKE ARGUMENTS]: applies the preset to a new folder, and again whenever the
# machine changes. A folder that was first configured by hand keeps its settings.
configure_default() {
  local machine stamp=$build/machine.txt fitted=false
  machine=$(describe_machine)
  if [[ -f $stamp ]]; then
    [[ $(<"$stamp") != "$machine" ]] || fitted=true
  elif [[ -z ${KAMERTON_CUDA:-} ]]; then
    fitted=true
  fi
  if [[ -f $build/build.ninja || -f $build/Makefile ]] && $fitted; then
    (($# == 0)) || cmake -S "$root" -B "$build" "$@" >&2
    return
  fi
  # Emptied first, so that a failed attempt is made again.
  [[ ! -f $stamp ]] || : >"$stamp"
  # CMake would otherwise keep to the toolkit that it found before.
  apply_preset default -U 'CUDA_*' -U 'CUDAToolkit_*_*' \
    "-DKAMERTON_CUDA=${KAMERTON_CUDA:-AUTO}" "$@"
  echo "$machine" >"$stamp"
}

# apply_preset PRESET [CMAKE ARGUMENTS]: configures the folder $build.
apply_preset() {
  local generator=()
  # A folder keeps the generator that it was first configured with.
  if [[ ! -f $build/CMakeCache.txt ]] && has ninja; then
    generator=(-G Ninja)
  fi
  cmake -S "$root" -B "$build" --preset "$1" "${generator[@]}" "${@:2}" >&2
}

# configure PRESET [CMAKE ARGUMENTS]: sets $build to the preset's folder and configures it.
configure() {
  build=$root/build-$1
  case $1 in
    default)
      build=$root/build
      configure_default "${@:2}"
      ;;
    ci)
      # Other presets use the system's XRT, if it has one, since only that can reach an NPU.
      find_xrt
      find_nvcc
      provide_vulkan_sdk
      apply_preset "$@" "-DXRT_ROOT=$xrt" "-DVulkanCompute_ROOT=$prefix"
      ;;
    *) apply_preset "$@" ;;
  esac
}

# A phone has many cores, but Android ends an app that fills the memory.
count_jobs() {
  local cores gibibytes
  cores=$(nproc)
  if in_termux; then
    gibibytes=$(awk '/^MemAvailable:/ { print int($2 / 1048576) }' /proc/meminfo)
    ((cores <= gibibytes)) || cores=$((gibibytes > 0 ? gibibytes : 1))
  fi
  echo "$cores"
}

# compile TARGET...
compile() {
  cmake --build "$build" --target "$@" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(count_jobs)}" \
    </dev/null >&2
}

# provide NAME KEY COMMAND...: sets $prefix to a folder that `COMMAND... FOLDER` has filled. It is
# made again only when KEY changes, or if the last attempt was cut short.
provide() {
  local name=$1 key=$2
  shift 2
  prefix=$tools/$name-$(sha256sum <<<"$key" | cut -c 1-12)
  mkdir -p "$tools"
  (
    flock 9
    if [[ ! -e $prefix/.complete ]]; then
      say "Installing $name in $prefix"
      rm -rf "$prefix"
      "$@" "$prefix" >&2
      touch "$prefix/.complete"
    fi
  ) 9>"$tools/$name.lock"
}

# conda_create PACKAGE... FOLDER
conda_create() {
  has micromamba || fail "install micromamba, to get this from conda-forge: ${*:1:$#-1}"
  micromamba create --quiet --yes --override-channels --channel conda-forge \
    --prefix "${*: -1}" "${@:1:$#-1}"
}

# Sets $prefix to a folder with PoCL, which runs OpenCL on the CPU, and a loader that finds it.
provide_pocl() {
  provide pocl pocl-cpu=7.1 conda_create pocl-cpu=7.1
}

# Sets $prefix to a folder with Intel's OpenCL runtime for the CPU, and a loader that finds it.
provide_intel_opencl() {
  provide intel-opencl intel-opencl-rt=2026.2 conda_create intel-opencl-rt=2026.2
}

# Sets $prefix to a folder with Vulkan's headers and shaderc, which have cooperative matrices where
# Debian 12's do not.
provide_vulkan_sdk() {
  local packages=(libvulkan-headers=1.4.341 shaderc=2026.3)
  provide vulkan-sdk "${packages[*]}" conda_create "${packages[@]}"
}

# Sets $prefix to a folder with lavapipe, which runs Vulkan on the CPU, its loader and the validation
# layers.
provide_lavapipe() {
  local packages=(mesa-lavapipe=26.2 libvulkan-loader=1.4.341 vulkan-validation-layers=1.4.341)
  provide lavapipe "${packages[*]}" conda_create "${packages[@]}"
}

# provide_cuda VERSION: sets $prefix to a folder with that nvcc, and the libraries that we link.
provide_cuda() {
  provide "cuda-$1" "$1" conda_create "cuda-version=$1" cuda-nvcc-impl cuda-cudart-static \
    libcublas-dev
}

# Puts an nvcc on the PATH: the system's, if it has one.
find_nvcc() {
  has nvcc || PATH+=:/usr/local/cuda/bin
  if ! has nvcc; then
    provide_cuda 13.0
    PATH+=:$prefix/bin
  fi
}

# unpack_debian SUITE ARCHITECTURE PACKAGE... FOLDER: takes packages from this system's mirror. They
# are only unpacked, with package lists of their own, so the system's packages stay as they are.
unpack_debian() {
  local suite=$1 architecture=$2 folder=${*: -1} release mirror
  release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $release" "Component: main" | sed -n 1p)
  mkdir -p "$folder/apt/lists/partial"
  (
    cd "$folder/apt" || exit
    local keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    echo "deb [signed-by=$keyring] $mirror $suite main" >sources.list
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=-
      -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Architecture=$architecture"
      -o "APT::Architectures=$architecture")
    "${apt[@]}" update </dev/null
    "${apt[@]}" download "${@:3:$#-3}" </dev/null
    for package in ./*.deb; do
      dpkg-deb --extract "$package" "$folder"
    done
  )
  rm -r "$folder/apt"
}

# Sets $xrt to a prefix with XRT's headers and library.
find_xrt() {
  install_packages uuid-dev
  xrt=${XRT_ROOT:-}
  if [[ -z $xrt ]]; then
    on_debian || fail "install XRT, and set XRT_ROOT to its prefix"
    provide xrt trixie-backports \
      unpack_debian trixie-backports "$(dpkg --print-architecture)" libxrt-dev libxrt2
    xrt=$prefix/usr
  fi
}

create_python() {
  local folder=$1
  if has micromamba; then
    # PyPI's torch brings gigabytes of GPU libraries, which an oracle on the CPU never loads.
    conda_create python=3.12 pip pytorch-cpu torchvision "$folder"
  else
    install_packages python3-venv
    python3 -m venv "$folder"
  fi
  export PIP_ROOT_USER_ACTION=ignore
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check \
    --requirement "$root/tests/requirements.txt"
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps \
    --requirement "$root/tests/requirements-alone.txt"
}

# Sets $python to an interpreter that has tests/requirements.txt.
find_python() {
  python=${KAMERTON_PYTHON:-}
  if [[ -z $python ]]; then
    provide python "$(cat "$root"/tests/requirements{,-alone}.txt)" create_python
    python=$prefix/bin/python
  fi
}

# Debian's llama.cpp, through the script that comes with the public test data.
unpack_llama_cpp() {
  bash "$llama_cpp_script" "$1" llama.cpp-examples
  [[ $("$1/bin/llama-server" --version 2>&1) == *"build $llama_cpp_build,"* ]] ||
    say "The tests were written against llama.cpp's build $llama_cpp_build, and this is another"
}

# Sets $python, and exports where the end-to-end tests find the programs that they compare us with.
# One that cannot be had here is left out, and its tests say so.
find_oracles() {
  find_python
  if [[ -z ${KAMERTON_TEST_OPENCL:-} ]] && has micromamba; then
    provide_pocl
    export KAMERTON_TEST_OPENCL=$prefix/lib/libOpenCL.so.1 POCL_CACHE_DIR=$tools/opencl-programs/pocl
  fi
  if [[ -z ${KAMERTON_TEST_LAVAPIPE:-} ]] && has micromamba; then
    provide_lavapipe
    export KAMERTON_TEST_LAVAPIPE=$prefix
  fi
  if [[ -z ${KAMERTON_LLAMA_CPP:-} && -f $llama_cpp_script && $(uname -m) == x86_64 ]] && on_debian; then
    provide llama.cpp "$llama_cpp_build" unpack_llama_cpp
    export KAMERTON_LLAMA_CPP=$prefix/bin
  fi
}
