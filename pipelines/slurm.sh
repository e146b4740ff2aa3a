#!/bin/sh
# Usage: sbatch [SBATCH_OPTION...] slurm.sh TRAIN_OPTION...
# Trains with a rank for each GPU, and requeues itself until the run is finished. train must be on PATH.
# Five minutes before the time limit, Slurm sends the ranks SIGTERM, and they save and exit with status 75.
# Ask for processors and memory yourself, as in sbatch --cpus-per-task=4 --mem=0. If this script did, sbatch would
# refuse the other ways to ask, such as --mem-per-gpu.
#SBATCH --job-name=lmpipe
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=4:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

if [ -z "${SLURM_JOB_ID:-}" ] || [ $# = 0 ]; then
    echo "Usage: sbatch [SBATCH_OPTION...] slurm.sh TRAIN_OPTION..." >&2
    exit 2
fi

# Killing the rest at the first status of 75 would hide that status.
# The srun of Slurm 22.05 and 23.02 does not inherit --cpus-per-task.
srun --wait=120 --kill-on-bad-exit=0 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} train "$@"
status=$?
[ $status = 75 ] || exit $status
scontrol requeue "$SLURM_JOB_ID"
