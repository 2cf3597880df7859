#!/usr/bin/env bash
# The wall time and peak memory of `colltune run` on large simulated calls (Debian: time).
set -euo pipefail
source "$(dirname "$0")/common"

while read -r site collective algorithm nodes ranks bytes; do
    printf '%s\n' "collectives = ['$collective']" "algorithms = ['$algorithm']" \
        "nodes = [$nodes]" "ranks_per_node = [$ranks]" "bytes = ['$bytes']" >"$scratch/suite.toml"
    command time -f '%e s, %M KiB' -o "$scratch/cost" \
        "$colltune" run "$scratch/suite.toml" --site "$site" --out "$scratch/out" >/dev/null
    echo "$site $collective $algorithm ${nodes}x$ranks $bytes: $(<"$scratch/cost")"
    rm -r "$scratch/out"
done <<'CALLS'
nurion allreduce rabenseifner:segment=0 8192 1 16MiB
nurion bcast binary:segment=128KiB 4096 1 16MiB
nurion allreduce hierarchical-rabenseifner:leaders=1 512 64 16MiB
nurion alltoall direct:segment=0 512 1 64KiB
nurion alltoall pairwise 2048 1 64KiB
switch allreduce ring:segment=0 8192 1 16MiB
CALLS
