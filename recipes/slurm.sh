#!/usr/bin/env bash
# Any treadle command on several machines. Submit it again, with the same --out, and it continues.
#   sbatch --nodes 4 recipes/slurm.sh sft --config job.yaml --out /shared/run
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
set -euo pipefail

# torchrun gives its ranks 30 s after SIGTERM, which may be too short for a large checkpoint. The stop file has no such
# limit: `touch RUN/STOP` saves and ends the job.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
exec srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$first:29500" \
    -m treadle "$@"
