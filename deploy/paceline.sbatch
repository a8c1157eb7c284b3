#!/bin/bash
# One `paceline join` on each machine of the allocation:
#
#   sbatch --nodes 4 deploy/paceline.sbatch FOLDER PROGRAM [ARGUMENT...]
#
# FOLDER gets the key and the job, and every machine must see it. Submitting the same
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
place=$folder/checkpoints
export PACELINE_KEY=$folder/job.key PACELINE_COORD_PORT=${PACELINE_PORT:-0}
export PACELINE_MIN_NODES=$SLURM_JOB_NUM_NODES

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

warned=false
trap 'warned=true' TERM
# srun fails if any machine does, so each one that sees the job end leaves a note.
note=$folder/ended
rm -f "$note"
# shellcheck disable=SC2016
"${on_each_machine[@]}" bash -c 'trap : TERM
    paceline join "$0" --dir "$1/$SLURMD_NODENAME" -- "${@:3}" && touch "$2"' \
    "$place" "$scratch" "$note" "${@:2}" &
# Again and again, since the job may be between two coordinators.
while kill -0 $! 2>/dev/null; do
    ! $warned || paceline stop --dir "$place" &>/dev/null || true
    sleep 1
done

status=0
rm "$note" 2>/dev/null && paceline stop --dir "$place" || status=1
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
