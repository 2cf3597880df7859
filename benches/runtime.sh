#!/usr/bin/env bash
# Tunes this machine, then times an unmodified C program's collectives against the library's own,
# and the Rust API's all-reduce.
# ROUNDS is the number of repetitions, since the core-to-core latency changes only every few minutes.
set -euo pipefail
source "$(dirname "$0")/common"

time "$colltune" tune --out "$scratch/tuned" >/dev/null
mpicc -O2 "$benches/interleaved_ab.c" -o "$scratch/interleaved_ab"
eight=(allreduce reduce bcast allgather reduce_scatter_block alltoall gather scatter)
for ((round = 0; round < ${ROUNDS:-10}; round++)); do
    mpirun -np 2 "$colltune" exec --table "$scratch/tuned/table.json" -- \
        "$scratch/interleaved_ab" 20 "${eight[@]}" in-place allreduce
done | awk -F, '
    $1 != "collective" { sums[$1, $2, $3] += log($5 / $6); rounds[$1, $2, $3]++ }
    END {
        for (cell in sums) for (all = 0; all < 2 - (cell ~ /in place/); all++) {
            split(cell, fields, SUBSEP)
            key = sprintf("%-22s %-5s", all ? "all eight" : fields[1], fields[3])
            ratio = exp(sums[cell] / rounds[cell])
            if (!cells[key]++ || ratio < worst[key]) { worst[key] = ratio; worst_bytes[key] = fields[2] }
            logs[key] += log(ratio)
        }
        for (key in cells)
            printf "%s %3d cells  %.2fx the library  worst %.2fx at %d B\n",
                key, cells[key], exp(logs[key] / cells[key]), worst[key], worst_bytes[key] | "sort"
    }'

mpicc -O2 "$benches/passthrough_overhead.c" -o "$scratch/passthrough_overhead"
mpirun -np 2 "$colltune" exec --force bcast=direct -- "$scratch/passthrough_overhead"

cd "$benches/.."
cargo bench --quiet --bench api \
    --config "target.'cfg(unix)'.runner = ['$mpirun', '-np', '2']" -- "$scratch/tuned/table.json"
