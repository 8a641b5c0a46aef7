#!/bin/bash
# Train on several nodes. The arguments are those of `retro train`, and all nodes must see the
# database and the run's folder:
#
#   sbatch examples/train_on_slurm.sh --db db --out runs/large model=paper_7_5b \
#       parallel.tensor=4 parallel.sequence=true parallel.pipeline=2
#
# Five minutes before its time is up, the run saves and stops. Submit it again to go on.
#
#SBATCH --job-name=retro
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --open-mode=append
set -euo pipefail

hosts=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))

# One torchrun on each node starts a rank for each GPU. It passes SIGTERM on to them, and then
# waits as long as saving may take. PyTorch 2.11's waits only 30 seconds.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit=1 bash -c \
    'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --master-addr="${hosts[0]}" \
    --master-port="${MASTER_PORT:-29500}" \
    -m retro train "$@"
