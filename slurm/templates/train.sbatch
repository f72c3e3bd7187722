#!/bin/bash
# Training on one node without submitit, one process per GPU. Submit from the checkout, with its
# environment active. It saves and exits 120 s before the time limit; submit it again to resume.
# The warning is SIGTERM, which accelerate relays, and `exec` makes Slurm deliver it to the right process.
#   sbatch slurm/templates/train.sbatch out=DIR category=desert
#SBATCH --job-name=anchorcomp-train
#SBATCH --time=4:00:00
#SBATCH --signal=B:TERM@120
#SBATCH --cpus-per-task=4
#SBATCH --mem=16G
#SBATCH --gres=gpu:a100:1
set -euo pipefail
export HF_HUB_OFFLINE=1 OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

gpus=${SLURM_GPUS_ON_NODE:-1}
if ((gpus == 1)); then
    exec python jobs/train.py "$@"
fi
OMP_NUM_THREADS=$(((SLURM_CPUS_PER_TASK + gpus - 1) / gpus))
exec accelerate launch --config_file slurm/accelerate.yaml --num_machines 1 --num_processes "$gpus" \
    --main_process_port 0 jobs/train.py "$@"
