#!/bin/sh
# Slurm HealthCheckProgram: drain the node if its gate is closed, and return it once it has healed.
#
# For sites that do not set [slurm] manage, or want a second line for when the agent is down. Slurm passes
# no PATH and no SLURM_CONF; set what differs from the defaults in /etc/default/healthctl.

PATH=${PATH:+$PATH:}/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/opt/slurm/bin
export PATH
set -a
# shellcheck disable=SC1091
[ -r /etc/default/healthctl ] && . /etc/default/healthctl
set +a

# In a session of its own: Slurm kills this script after 60 seconds, and with no agent a validate takes longer.
cd / && exec setsid -f -w "${HEALTHCTL_BIN:-healthctl}" slurm sync
