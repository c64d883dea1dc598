# shellcheck shell=bash
# Completes kamerton's commands and flags, which it asks of the program. Other words are files.

_kamerton() {
  local program=${1/#\~/$HOME} word=$2 candidates=
  if ((COMP_CWORD == 1)); then
    candidates=$("$program" --help 2>/dev/null | awk '/^  / { print $1 }')
    candidates+=" --help --version"
  elif [[ $word == -* ]]; then
    candidates=$("$program" "${COMP_WORDS[1]}" --list-flags 2>/dev/null | cut -f 1 | tr , ' ')
    candidates+=" --help"
  fi
  mapfile -t COMPREPLY < <(compgen -W "$candidates" -- "$word")
}

complete -o default -F _kamerton kamerton
