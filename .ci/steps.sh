# shellcheck shell=bash
# What the scripts in .ci share. Their tools and caches lie outside the checkout, so a fresh clone on
# the same machine is quick.

# shellcheck source=scripts/setup.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/setup.sh"
cd "$root" || exit

export CI=true
# Debug information would otherwise tie cached objects to the checkout's folder.
export CCACHE_NOHASHDIR=1

# Makes the folder in which `step` keeps its logs and results.
begin_steps() {
  results=$(mktemp -d)
  trap 'rm -rf "$results"' EXIT
  : >"$results/summary"
}

# step COMMAND...: runs it and notes its time and verdict. Steps run side by side, so its output is
# held until it ends.
step() {
  local start=$SECONDS verdict=passed log
  log=$(mktemp -p "$results" --suffix .log)
  say "Started: $*"
  "$@" </dev/null >"$log" 2>&1 || verdict=FAILED
  (
    flock 9
    cat "$log"
    printf '%5d s  %s  %s\n' $((SECONDS - start)) "$verdict" "$*" | tee -a "$results/summary"
  ) 9>"$results/lock"
  rm "$log"
}

# Waits for the steps, lists them, and fails if any did.
end_steps() {
  wait
  say "Steps"
  cat "$results/summary"
  [[ -z $(find "$results" -name '*.log') ]] || fail "a step was cut short"
  ! grep -q '^ *[0-9]* s  FAILED' "$results/summary" || fail "the steps marked FAILED did not pass"
  say "Everything passed in $SECONDS s"
}

# run_checks 'PART...' [CHOSEN...]: calls check_PART for those chosen, or for them all.
run_checks() {
  local all=$1 part
  shift
  # shellcheck disable=SC2086
  (($# > 0)) || set -- $all
  for part; do
    [[ " $all " == *" $part "* ]] || fail "there is no part '$part'; choose among: $all"
    timed "$part" "check_$part"
  done
}

# compile_shared TARGET...: builds in $KAMERTON_BUILD_DIR, or else in the ci preset's folder, and sets
# $build to it. Parts that run side by side take turns.
compile_shared() {
  build=${KAMERTON_BUILD_DIR:-$root/build-ci}
  mkdir -p "$build"
  (
    flock 9
    [[ -n ${KAMERTON_BUILD_DIR:-} || -f $build/build.ninja ]] || configure ci
    compile "$@"
  ) 9<"$build"
}
