# Completes kamerton's commands and flags, which it asks of the program. Other words are files.

function __kamerton_candidates
    set -l words (commandline --current-process --tokenize --cut-at-cursor)
    set -l program (string replace -r '^~' $HOME -- $words[1])
    command -q $program; or return
    if test (count $words) -eq 1
        $program --help | string replace -rf '^  (\S+) +' '$1\t'
    else if string match -q -- '-*' (commandline --current-token)
        for line in ($program $words[2] --list-flags 2>/dev/null)
            set -l fields (string split \t -- $line)
            printf '%s\n' (string split , -- $fields[1])\t$fields[4]
        end
    end
end

complete -c kamerton -n __fish_is_first_arg -f
complete -c kamerton -a '(__kamerton_candidates)'
