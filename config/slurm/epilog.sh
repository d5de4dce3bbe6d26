#!/bin/sh
# Slurm Epilog: tell healthctl that the job ended, so that it looks at the node again.
#
# Always exits 0: an epilog that fails drains the node with a reason that nobody lifts.

PATH=${PATH:+$PATH:}/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
# shellcheck disable=SC1091
[ -r /etc/default/healthctl ] && . /etc/default/healthctl

curl -q -s --noproxy '*' -m 5 --unix-socket "${HEALTHCTL_SOCKET:-/run/healthctl/agent.sock}" -X POST \
    "http://localhost/v1/epilog?job=${SLURM_JOB_ID:-}&node=${SLURMD_NODENAME:-}" </dev/null >/dev/null 2>&1
exit 0
