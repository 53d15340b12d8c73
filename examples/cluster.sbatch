#!/bin/bash
# cluster.py as a SLURM job that pauses before its time limit, requeues itself and goes on. From the repository's root:
#
#   sbatch --nodes 2 --time 4:00:00 examples/cluster.sbatch --epochs 1000 --fsdp
#
# It needs torch 2.12 or later, for torchrun's --shutdown-timeout.
#
#SBATCH --job-name=cluster
#SBATCH --time=1:00:00
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, and so its folder. In an array, SLURM_JOB_ID may stand for all of the tasks.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
folder=${RUN_FOLDER:-runs/job-$job}
export PILLION_GRACE=100 # seconds for the last save: less than the 120 of --signal

# SIGUSR1 has to be listed, or it kills torchrun and leaves the ranks running.
srun torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 2 \
    --rdzv-backend c10d --rdzv-id "$job" \
    --rdzv-endpoint "$SLURMD_NODENAME:${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 --shutdown-timeout "$PILLION_GRACE" \
    examples/cluster.py "$folder" "$@" &
step=$!

# With B: the warning comes to this shell alone, and cuts `wait` short. srun passes it on to every node.
warned=
trap 'warned=yes; kill -USR1 $step' USR1
wait $step
status=$?
if [ "$warned" ]; then
    wait $step || exec scontrol requeue "$job"
    status=0 # the run finished just in time
fi
exit $status
