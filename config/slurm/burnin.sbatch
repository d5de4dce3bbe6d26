#!/bin/sh
# Burn in every node of a Slurm job at once, then merge the results into one table.
#
#   sbatch --nodelist='gpu[001-072]' burnin.sbatch [healthctl burnin's options, such as --repeat 3]
#
# Slurm starts no such job while one of its nodes is drained, and cancels it when the prolog fails on one.
# Run without sbatch, this submits a job for each node instead, so that no node holds up another:
#
#   burnin.sbatch 'gpu[001-072]' [options]
#
# Submit it from a folder that all nodes share, as root or as a user who may `sudo -n healthctl`.
# The job ends with the exit code of `healthctl report`. These can be set in the environment:
#   BURNIN_OUTPUT    where the results' folder, burnin-JOBID, goes; by default here
#   BURNIN_DRAIN=1   drain each node that fails, with a reason that only an operator lifts
#   HEALTHCTL_BIN    healthctl's path on the nodes
#
#SBATCH --job-name=burnin
#SBATCH --output=burnin-%j.out
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --ntasks-per-node=1
#SBATCH --time=08:00:00
#SBATCH --no-kill
#SBATCH --no-requeue
# Before the time limit, so that the nodes stop in order and the report is still written.
#SBATCH --signal=INT@120

PATH=$PATH:/usr/local/sbin:/usr/local/bin

if [ -z "$SLURM_JOB_ID" ]; then
    case $1 in "" | -*)
        echo "usage: $0 NODELIST [options], or sbatch --nodelist=NODELIST $0 [options]" >&2
        exit 3
        ;;
    esac
    nodes=$(scontrol show hostnames "$1") || exit 3
    hostlist=$(scontrol show hostlist "$(echo "$nodes" | paste -sd,)") || exit 3
    shift
    BURNIN_OUTPUT=${BURNIN_OUTPUT:-$PWD}/burnin-$(date -u +%Y%m%dT%H%M%SZ)
    export BURNIN_OUTPUT
    mkdir -m 755 "$BURNIN_OUTPUT" || exit 3 # root on the nodes may be squashed
    status=0
    for node in $nodes; do
        sbatch --nodelist="$node" --output="$BURNIN_OUTPUT/$node.out" "$0" "$@" || status=3
    done
    out=$(sinfo --all --noheader --Node --nodes="$hostlist" --states=DRAIN,DOWN,FAIL --format='  %N is %T: %E' | sort -u)
    [ -z "$out" ] || cat >&2 <<END
Warning: the jobs of these nodes wait until the nodes are back in service:
$out
To burn one in now, scancel its job and run this on it: sudo healthctl burnin --output '$BURNIN_OUTPUT' $*
END
    echo "For the table so far: healthctl report '$BURNIN_OUTPUT' --expect '$hostlist'"
    exit "$status"
fi

BURNIN_RESULTS=${BURNIN_OUTPUT:-$PWD}/burnin-$SLURM_JOB_ID
HEALTHCTL_BIN=$(command -v "${HEALTHCTL_BIN:-healthctl}") || {
    echo "healthctl is not on the PATH; set HEALTHCTL_BIN" >&2
    exit 3
}
export BURNIN_RESULTS HEALTHCTL_BIN
mkdir "$BURNIN_RESULTS" || exit 3
chmod 1777 "$BURNIN_RESULTS" # root on the nodes may be squashed
scontrol show topology >"$BURNIN_RESULTS/topology.conf" 2>/dev/null # it gives the report its racks

# shellcheck disable=SC2016 # expanded on each node
on_each_node='
    trap : INT TERM
    sudo=
    [ "$(id -u)" = 0 ] || sudo="sudo -n"
    $sudo "$HEALTHCTL_BIN" burnin --job "$SLURM_JOB_ID" --node "$SLURMD_NODENAME" --output "$BURNIN_RESULTS" "$@"
    if [ $? = 2 ] && [ "$BURNIN_DRAIN" = 1 ]; then
        case $(sinfo --noheader --Node --nodes="$SLURMD_NODENAME" --format=%E | head -n 1) in
        none | "hc: "*)
            $sudo scontrol update NodeName="$SLURMD_NODENAME" State=DRAIN Reason="burn-in failed: $BURNIN_RESULTS" ;;
        esac
    fi
    exit 0'

# One bad node must not end the others' runs, and each needs all of its CPUs and GPUs.
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --whole --cpu-bind=none --mpi=none \
    --no-kill --kill-on-bad-exit=0 --wait=0 --export=ALL --input=none --output="$BURNIN_RESULTS/%N.log" \
    sh -c "$on_each_node" sh "$@"
chmod 755 "$BURNIN_RESULTS"

echo "Results are in $BURNIN_RESULTS"
exec "$HEALTHCTL_BIN" report "$BURNIN_RESULTS" --expect "$SLURM_JOB_NODELIST" \
    --html "$BURNIN_RESULTS/report.html" --csv "$BURNIN_RESULTS/report.csv"
