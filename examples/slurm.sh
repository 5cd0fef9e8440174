#!/bin/bash
# A run on several nodes that outlasts time limits and preemption. The arguments are those of `tokenloom train`:
#   sbatch examples/slurm.sh run.toml --out "$SCRATCH/runs/books"
# If the scratch disk may be purged or lost, add --checkpoint.mirror s3://bucket/books.
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=8 --cpus-per-task=32 --time=04:00:00
#SBATCH --requeue --open-mode=append
#SBATCH --signal=B:USR1@300

# The seconds that torchrun gives its workers to save after a signal. PyTorch 2.11 ignores this, and gives 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280
# Without this, torchrun cannot take a restarted machine back in.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# Slurm sends SIGUSR1 five minutes before the time limit, and srun passes it on to torchrun.
trap 'go_on=1; kill -USR1 "$step"' USR1
# On preemption and scancel, Slurm signals torchrun itself. This script must only outlive the save.
trap : TERM

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" \
    torchrun --nnodes "$SLURM_NNODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$head:${MASTER_PORT:-29500}" --rdzv-id "$SLURM_JOB_ID" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    -m tokenloom train "$@" &
step=$!

while kill -0 "$step" 2> /dev/null; do
    wait "$step"  # A trapped signal ends this early.
done
wait "$step"
status=$?

# Slurm does not requeue a preempted job that ends by itself within its grace time.
job=$(scontrol show job "$SLURM_JOB_ID")
if [[ $job =~ JobState=RUNNING && $job =~ PreemptTime=[0-9] ]]; then
    go_on=1
fi
# The status alone cannot decide: after a signal torchrun exits with 1, as after a crash, even if the run has saved.
if [[ $go_on && $status != 0 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
