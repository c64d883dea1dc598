# shellcheck shell=bash
# What scripts/run, scripts/test and scripts/lint share. Each step does nothing once it is done, and
# reports on stderr, so that stdout stays the program's.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# Outside the checkout, so that every clone shares it.
tools=${KAMERTON_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/kamerton-tools}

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
  # Standard input may be a prompt for the model, which apt-get must not consume.
  "${as_root[@]}" apt-get update -qq </dev/null >&2 || say "Using the package lists as they are"
  "${as_root[@]}" apt-get install -y -qq --no-install-recommends -o DPkg::Lock::Timeout=900 \
    "${missing[@]}" </dev/null >&2 ||
    fail "the packages could not be installed; $remedy"
}

install_build_packages() {
  if in_termux; then
    install_packages boost boost-headers ca-certificates ccache clang cli11 cmake fmt \
      libandroid-spawn libcurl libedit libiconv libsndfile libsoxr libspdlog ninja nlohmann-json \
      opencl-headers openssl pcre2 pkg-config utf8proc xxhash zlib
    return
  fi
  local packages=(
    ca-certificates ccache g++ libcli11-dev libedit-dev libfmt-dev libpcre2-dev libsndfile1-dev
    libsoxr-dev libspdlog-dev libssl-dev libutf8proc-dev libxxhash-dev ninja-build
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

install_test_packages() {
  install_build_packages
  install_packages curl dpkg-dev ffmpeg file fish groff-base libgmock-dev libgtest-dev \
    librapidcheck-dev runit zsh
  if [[ $(uname -m) == x86_64 ]]; then
    install_packages libze-dev spirv-tools
    has ocloc || install_packages intel-opencl-icd
  fi
}

# For the chat page's tests, which are skipped without it. Ubuntu has Chromium only as a snap.
install_browser() {
  if ! has chromium && ! has chromium-browser && grep -qs '^ID=debian' /etc/os-release; then
    install_packages chromium
  fi
}

# configure PRESET [CMAKE ARGUMENTS]: sets $build to the preset's folder and configures it.
configure() {
  local preset=$1 generator=()
  shift
  build=$root/build
  [[ $preset == default ]] || build+=-$preset
  # A folder keeps the generator that it was first configured with.
  if [[ ! -f $build/CMakeCache.txt ]] && has ninja; then
    generator=(-G Ninja)
  fi
  # Other presets use the system's XRT, if it has one, since only that can reach an NPU.
  if [[ $preset == ci ]]; then
    find_xrt
    set -- -DKAMERTON_XDNA=ON "-DXRT_ROOT=$xrt" "$@"
  fi
  cmake -S "$root" --preset "$preset" "${generator[@]}" "$@" >&2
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

# Takes XRT from the next Debian's backports, through this system's mirror. It is only unpacked, and
# has package lists of its own, so the system's packages stay as they are.
unpack_xrt() {
  local folder=$1 release mirror
  release=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $release" "Component: main" | sed -n 1p)
  mkdir -p "$folder/apt/lists/partial"
  (
    cd "$folder/apt" || exit
    local keyring=/usr/share/keyrings/debian-archive-keyring.gpg
    echo "deb [signed-by=$keyring] $mirror trixie-backports main" >sources.list
    local apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=-
      -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD")
    "${apt[@]}" update </dev/null
    "${apt[@]}" download libxrt-dev libxrt2 </dev/null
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
    grep -qs '^ID=debian' /etc/os-release || fail "install XRT, and set XRT_ROOT to its prefix"
    provide xrt trixie-backports unpack_xrt
    xrt=$prefix/usr
  fi
}

create_python() {
  local folder=$1
  if has micromamba; then
    # PyPI's torch brings gigabytes of GPU libraries, which an oracle on the CPU never loads.
    conda_create python=3.12 pip pytorch-cpu "$folder"
  else
    install_packages python3-venv
    python3 -m venv "$folder"
  fi
  export PIP_ROOT_USER_ACTION=ignore
  "$folder/bin/python" -m pip install --quiet --disable-pip-version-check \
    --requirement "$root/tests/requirements.txt"
}

# Sets $python to an interpreter that has tests/requirements.txt.
find_python() {
  python=${KAMERTON_PYTHON:-}
  if [[ -z $python ]]; then
    provide python "$(<"$root/tests/requirements.txt")" create_python
    python=$prefix/bin/python
  fi
}
