#!/bin/sh
# Slurm Prolog: let the job start only if healthctl's prolog gate admits it.
#
# A healthy node costs one curl. Slurm passes no PATH and sets no time limit, so both are set here.
# These can be set in the environment or in /etc/default/healthctl:
#   HEALTHCTL_SOCKET, HEALTHCTL_CONFIG, HEALTHCTL_BIN
#   HEALTHCTL_TIMEOUT   seconds for each way of asking; keep it above the gate's budget_seconds

PATH=${PATH:+$PATH:}/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/slurm/bin
export PATH
# shellcheck disable=SC1091
[ -r /etc/default/healthctl ] && . /etc/default/healthctl
: "${HEALTHCTL_SOCKET:=/run/healthctl/agent.sock}" "${HEALTHCTL_TIMEOUT:=20}"

answer=$(curl -q -s --noproxy '*' -m "$HEALTHCTL_TIMEOUT" --unix-socket "$HEALTHCTL_SOCKET" -X POST \
    "http://localhost/gate/prolog?brief&job=${SLURM_JOB_ID:-}&node=${SLURMD_NODENAME:-}" 2>/dev/null)
asked=$?
[ "$answer" = ADMIT ] && exit 0

: "${HEALTHCTL_BIN:=healthctl}"
config=${HEALTHCTL_CONFIG:-/etc/healthctl/config.toml}
node=${SLURMD_NODENAME:-$(uname -n | cut -d. -f1)}
export HEALTHCTL_SOCKET ${HEALTHCTL_CONFIG:+HEALTHCTL_CONFIG}
cd / || exit 1

# Print a command's output, giving up after SECONDS even if it cannot be killed. It gets none of our
# descriptors: Slurm waits for whoever holds the prolog's output.
within() {
    seconds=$1
    shift
    (timeout -s KILL "$seconds" "$@" </dev/null 2>/dev/null &) | timeout "$seconds" cat
}

ask() {
    answer=$(within "$HEALTHCTL_TIMEOUT" "$HEALTHCTL_BIN" gate prolog "$@")
    [ "$answer" = ADMIT ] && exit 0
}

denied() {
    [ "${answer#DENY }" != "$answer" ]
}

# setting TABLE KEY: the value that this node's config files give last, for when no Python runs.
setting() {
    for file in "$config" "${config%/*}"/conf.d/*.toml; do
        [ -r "$file" ] && echo '[]' && LC_ALL=C tr -d '\000\r' <"$file" && echo
    done | LC_ALL=C awk -v wanted="$1" -v key="$2" -v quotes="[\"']" -v names="$node $(uname -n)" '
        # Whether one item of a host list, such as gpu[01-72] or login*, covers the name.
        function covers(item, name,    first, end, ranges, bounds, count, i, size, number) {
            if (item == "") return name == ""
            first = substr(item, 1, 1)
            if (first == "*") return covers(substr(item, 2), name) || (name != "" && covers(item, substr(name, 2)))
            if (first != "[")
                return name != "" && (first == "?" || first == substr(name, 1, 1)) && covers(substr(item, 2), substr(name, 2))
            end = index(item, "]")
            for (i = split(substr(item, 2, end - 2), ranges, / *, */); i; i--) {
                count = split(ranges[i], bounds, "-")
                for (size = 1; substr(name, size, 1) ~ /[0-9]/; size++) {
                    number = substr(name, 1, size)
                    if ((size == length(bounds[1]) || (size > length(bounds[1]) && number !~ /^0/)) &&
                        number + 0 >= bounds[1] + 0 && number + 0 <= bounds[count] + 0 &&
                        covers(substr(item, end + 1), substr(name, size + 1))) return 1
                }
            }
            return 0
        }
        function is_for_us(list,    item, ours, i) {
            sub(/^ *\[/, "", list)
            while (match(list, /([^][, \t]|\[[^]]*\])+/)) {
                item = tolower(substr(list, RSTART, RLENGTH))
                list = substr(list, RSTART + RLENGTH)
                for (i = split(tolower(names), ours, " "); i; i--)
                    if (covers(item, ours[i]) || (sub(/\..*/, "", ours[i]) && covers(item, ours[i]))) return 1
            }
            return 0
        }
        function end_file() {
            if (value != "" && (only_on == "" || is_for_us(only_on))) last = value
            value = only_on = ""
        }
        { sub(/^[\357\273\277\376\377]+/, ""); sub(/(^|[ \t])#.*/, ""); gsub(quotes, "") }
        { gsub(/[ \t]*=[ \t]*/, "="); gsub(/^[ \t]+|[ \t]+$/, ""); bare = $0; gsub(/[ \t]/, "", bare) }
        $0 == "[]" { end_file() }
        # The list goes on until its brackets are closed.
        gsub(/\[/, "[", only_on) > gsub(/\]/, "]", only_on) { only_on = only_on " " $0; next }
        table == "[]" && /^only_on=/ { only_on = substr($0, length("only_on=") + 1) }
        /^\[/ { table = bare; next }
        (table == "[" wanted "]" && bare ~ "^" key "=") || (table == "[]" && bare ~ "^" wanted "(\\.|=.*[{,])" key "=") {
            value = substr($0, index($0, key "=") + length(key) + 1)
            sub(/[ \t]*[,}#].*/, "", value)
        }
        END { end_file(); print last }'
}

# Whether the fleet guard's share of the nodes like this one went out for AGENT_DOWN before it did.
# agent/drain/guard.py has the same rule. With "again", this node must itself still be out for AGENT_DOWN.
too_many_down() {
    SLURM_TIME_FORMAT=%s within 10 sinfo --all --noheader --Node --format='%N %R %T|%H|%E' | awk -F '|' \
        -v me="$node" -v again="${1:-}" -v among="$(setting slurm guard_among)" \
        -v share="$(setting slurm max_drained_fraction)" -v least="$(setting slurm min_drained_nodes)" '
        NF < 3 { next }
        { split($1, word, " "); name = word[1]; member[name, word[2]] = nodes[name] = 1 }
        name == me && among != "cluster" { mine[word[2]] = 1 }
        word[3] ~ /^(drain|down|fail)/ && $3 ~ /^hc: AGENT_DOWN/ { out[name] = $2 + 0 }
        END {
            if (again && !(me in out)) exit 1
            for (name in nodes) {
                like = 1
                for (partition in mine) if (!((name, partition) in member)) like = 0
                size += like
                if (like && (name in out) && name != me)
                    before += !(me in out) || out[name] < out[me] || (out[name] == out[me] && name < me)
            }
            exit !(before >= (least == "" ? 3 : least + 0) && before >= (share == "" ? 0.25 : share) * size - 1e-9)
        }'
}

# A broken install is on every node at once. The agent leaves a mark on a node that has a fault of its own.
guard_admits() {
    [ -e "$state_dir/unfit" ] && return 1
    [ $# = 0 ] && [ -n "$(find "$state_dir/guard-tripped" -mmin -5 2>/dev/null)" ] && return
    too_many_down "$@" || return 1
    touch "$state_dir/guard-tripped" 2>/dev/null
    echo "hc: AGENT_DOWN, but so are too many other nodes; the job may start" >&2
}

# 127: no curl on this node. Then healthctl itself asks the agent.
[ "$asked" = 127 ] && ask
denied || ask --local
state_dir=
if ! denied; then
    [ "$(setting agent enforce)" = false ] && exit 0
    state_dir=$(setting paths state_dir)
    : "${state_dir:=/var/lib/healthctl}"
    guard_admits && exit 0
    answer="DENY AGENT_DOWN: neither the agent nor healthctl gate prolog --local gave an answer"
    # By this note the agent will know that a bare "Prolog error" is ours.
    note=$state_dir/fallback/shell-${SLURM_JOB_ID:-}.json
    (mkdir -p "$state_dir/fallback" &&
        printf '{"at": %s, "job": "%s"}' "$(date +%s)" "${SLURM_JOB_ID:-}" >"$note") 2>/dev/null
fi

reason=$(printf 'hc: %s' "${answer#DENY }" | head -n 1 | LC_ALL=C tr -c ' !#-{}~\n' '?' | cut -b 1-200)
printf '%s\n' "$reason" >&2
marker=${reason#hc: }

# scontrol overwrites any reason, so look first, and write nothing if the state cannot be read.
# Exiting non-zero drains the node in any case, as "Prolog error" if it was in service.
shown=$(within 12 scontrol --all show node "$node")
state=$(printf '%s\n' "$shown" | sed -n 's/^ *State=\([^ ]*\).*/\1/p')
case $state in
"" | *REBOOT_*) exit 1 ;;
*DRAIN* | *DOWN* | *FAIL*) # Only then is the reason current: Slurm 23.11 to 25.11 can keep an old one.
    case $(printf '%s\n' "$shown" | sed -n 's/^   Reason=//p') in
    "hc: ${marker%%:*}:"*) exit 1 ;; # its time is the node's place in the fleet guard's order
    "" | "hc: "*) case $reason in "hc: VALIDATION"* | "hc: AGENT_DOWN"*) exit 1 ;; esac ;; # the reason that is there says more
    *) exit 1 ;;
    esac
    ;;
esac
within 12 scontrol update NodeName="$node" State=DRAIN Reason="$reason"

# The nodes of one large job all count zero and drain. Those past the limit find that out by counting again.
if [ -n "$state_dir" ] && [ "${state#*DRAIN}" = "$state" ] && sleep 2 && guard_admits again; then
    rm -f "$note"
    within 12 scontrol update NodeName="$node" State=UNDRAIN "Reason= "
    exit 0
fi
exit 1
