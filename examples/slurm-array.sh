#!/bin/sh
# Run a suite as a Slurm job array of SHARDS tasks, wait for them, and merge their results into OUT.
#
#   examples/slurm-array.sh SHARDS OUT [arguments of kernelproof run...]
#
# OUT must be on a file system that the nodes share. Ask for GPUs as usual, as with SBATCH_GRES=gpu:1.
set -eu

if [ "${1:-}" = --task ]; then
  out=$2
  shift 2
  # With --resume, a task that Slurm requeues goes on where it was.
  exec kernelproof run "$@" --resume --shard "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT" \
    --out "$out/shard-$SLURM_ARRAY_TASK_ID"
fi

shards=$1 out=$2
shift 2
mkdir "$out"
# A failed task is no reason to stop: merge has the verdict, and notices a shard that is missing.
sbatch --wait --array "1-$shards" --output "$out/task-%a.log" "$0" --task "$out" "$@" || true
kernelproof merge "$out"/shard-* --out "$out/merged"
