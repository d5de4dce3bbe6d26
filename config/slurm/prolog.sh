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
    "http://localhost/gate/prolog?job=${SLURM_JOB_ID:-}" 2>/dev/null)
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

# Whether the last word of the config's files is `enforce = false` under [agent].
observing_only() {
    for file in "$config" "${config%/*}"/conf.d/*.toml; do
        [ -r "$file" ] && echo '[]' && tr -d '\000\376\377\357\273\277' <"$file" && echo
    done | tr -d ' \t\r"'"'" | awk '
        { sub(/#.*/, "") }
        /^\[/ { table = $0; next }
        (table == "[agent]" && /^enforce=/) || (table == "[]" && /^agent(\.|=.*[{,])enforce=/) {
            observing = /enforce=false/
        }
        END { exit !observing }'
}

# 127: no curl on this node. Then healthctl itself asks the agent.
[ "$asked" = 127 ] && ask
denied || ask --local
if ! denied; then
    observing_only && exit 0
    answer="DENY AGENT_DOWN: neither the agent nor healthctl gate prolog --local gave an answer"
fi

reason=$(printf 'hc: %s' "${answer#DENY }" | head -n 1 | LC_ALL=C tr -c ' !#-{}~\n' '?' | cut -b 1-200)
echo "$reason" >&2

# scontrol overwrites any reason, so look first, and write nothing if the state cannot be read.
# Exiting non-zero drains the node in any case, as "Prolog error" if it has no reason.
shown=$(within 12 scontrol --all show node "$node")
case $shown in *State=*) ;; *) exit 1 ;; esac
case $shown in *REBOOT_*) exit 1 ;; esac
case $(printf '%s\n' "$shown" | sed -n 's/^   Reason=//p') in
"" | "hc: "*) within 12 scontrol update NodeName="$node" State=DRAIN Reason="$reason" ;;
esac
exit 1
