#compdef kamerton
# Completes kamerton's commands and flags, which it asks of the program. Other words are files.

local program=${(Q)~words[1]} line
local -a candidates fields
if ((CURRENT == 2)); then
  candidates=(${(f)"$($program --help 2>/dev/null | sed -n 's/^  \([a-z]*\)  */\1:/p')"})
  _describe command candidates
elif [[ $PREFIX == -* ]]; then
  for line in ${(f)"$($program $words[2] --list-flags 2>/dev/null)"}; do
    fields=("${(@ps:\t:)line}")
    candidates+=(${^${(s:,:)fields[1]}}:$fields[4])
  done
  _describe -o flag candidates
else
  _files
fi
