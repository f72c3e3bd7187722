#!/bin/bash
# A sharded GPU stage without submitit. Submit from the checkout, with its environment active:
#   sbatch --array=0-7 slurm/templates/gpu.sbatch generate out=DIR
# Array indices must start at 0. The tasks are distributed over the array.
#SBATCH --job-name=anchorcomp-gpu
#SBATCH --time=4:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --gres=gpu:a100:1
set -euo pipefail
export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

exec python "jobs/$1.py" --part "${SLURM_ARRAY_TASK_ID:-0}/${SLURM_ARRAY_TASK_COUNT:-1}" "${@:2}"
