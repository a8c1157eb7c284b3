#!/bin/bash
# One Paceline node on each machine of the allocation, and the coordinator on the first:
#
#   sbatch --nodes 4 deploy/paceline.sbatch FOLDER PROGRAM [ARGUMENT...]
#
# FOLDER gets the key and the checkpoints, and every machine must see it. Submitting the same
# again resumes. Flags are variables, as in `PACELINE_GPUS=all sbatch ...`.
#
#SBATCH --job-name=paceline
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# The others go on when a machine fails.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
# Time to save before the limit. B: spares the workers, which have the state.
#SBATCH --signal=B:TERM@120
set -euo pipefail

if (($# < 2)); then
    echo "usage: sbatch [--nodes N] paceline.sbatch FOLDER PROGRAM [ARGUMENT...]" >&2
    exit 2
fi
folder=$(realpath -m "$1")
port=${PACELINE_PORT:-7400}
# Slurm's name for a machine need not resolve.
host=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+')
export PACELINE_KEY=$folder/job.key PACELINE_COORD=$host:$port

mkdir -p "$folder"
paceline keygen --if-missing "$PACELINE_KEY"
on_each_machine=(srun --ntasks-per-node=1 --cpu-bind=none --no-kill --kill-on-bad-exit=0 --wait=0)
# Each machine saves on its own disk first. A run that fails leaves that to the next one.
inherited=true
if [[ ! -s $folder/scratch ]]; then
    inherited=false
    mktemp -d -t paceline.XXXXXXXX >"$folder/scratch"
fi
scratch=$(<"$folder/scratch")
if [[ $scratch != /*/paceline.???????? ]]; then
    echo "paceline.sbatch: $folder/scratch names no folder of this script's; remove that file" >&2
    exit 2
fi
"${on_each_machine[@]}" install -d -m 700 "$scratch"

# Slurm restarts no single process, and nothing ends without a coordinator.
coordinate() {
    local deaths=0
    until paceline coord --listen "0.0.0.0:$port" --dir "$scratch/coord" \
        --checkpoint-dir "$folder/checkpoints" --min-nodes "$SLURM_JOB_NUM_NODES"; do
        (($? > 128 && ++deaths <= 10)) || return 1
        sleep 1
    done
}

runs() {
    kill -0 "$1" 2>/dev/null
}

ends_soon() {
    local deadline=$((SECONDS + 15))
    while runs "$1" && ((SECONDS < deadline)); do sleep 0.2; done
    ! runs "$1"
}

# Again and again, since the coordinator may be between two lives.
stop() {
    while runs "$coord"; do
        paceline stop --dir "$scratch/coord" &>/dev/null || true
        sleep 0.2
    done
}

warned=false
trap 'warned=true' TERM
coordinate &
coord=$!
# shellcheck disable=SC2016
"${on_each_machine[@]}" sh -c 'exec paceline node --dir "$0/node-$SLURMD_NODENAME" -- "$@"' \
    "$scratch" "${@:2}" &
nodes=$!
while runs $coord && runs $nodes && ! $warned; do sleep 1; done

# Either side would wait for the other for ever, and hold the machines.
status=0
if $warned; then
    stop
elif ! ends_soon $coord; then
    echo "paceline.sbatch: every node has ended before the job" >&2
    status=1
    stop
fi
wait $coord || status=$?
ends_soon $nodes || kill $nodes
wait $nodes || true
if ((status != 0)); then
    echo "paceline.sbatch: $scratch on $SLURM_JOB_NODELIST may have the newest checkpoint, and" \
        "is kept; submit the same again with --nodelist=$SLURM_JOB_NODELIST" >&2
    exit $status
fi
# An early warning may have come before the job took up what the last run had left.
if $inherited && $warned; then
    exit 0
fi
"${on_each_machine[@]}" rm -rf "$scratch" || true
rm "$folder/scratch"
