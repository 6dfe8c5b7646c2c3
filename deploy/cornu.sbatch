#!/bin/bash
# One job of submit.sh: a shard of the participant level in an array, or else the group level.
set -euo pipefail
bids=$1 out=$2 shards=$3
shift 3
read -ra cornu <<<"${CORNU:-cornu}"
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    exec "${cornu[@]}" "$bids" "$out" participant --shard "$SLURM_ARRAY_TASK_ID/$shards" \
        --nprocs "${SLURM_CPUS_PER_TASK:-1}" "$@"
fi
exec "${cornu[@]}" "$bids" "$out" group "$@"
