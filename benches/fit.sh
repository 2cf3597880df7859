#!/usr/bin/env bash
# The time and memory that `fit` takes on synthetic results of 30 thousand and a million rows.
set -euo pipefail
source "$(dirname "$0")/common"

# Arguments: node counts, algorithms and repeats, for 10 collectives x 4 ranks per node x 25 sizes.
generate_results() {
    awk -v counts="$1" -v algorithms="$2" -v repeats="$3" 'BEGIN {
        srand(1)
        print "collective,algorithm,nodes,ranks_per_node,bytes,latency_us"
        for (c = 0; c < 10; c++) for (a = 0; a < algorithms; a++) {
            name = a ? "algorithm" a : "default"
            steps = rand(); copies = 1 + 4 * (1 - steps) * rand()
            for (n = 1; n <= counts; n++) for (ranks_per_node = 1; ranks_per_node <= 64; ranks_per_node *= 4) for (size = 0; size < 25; size++) {
                nodes = n + int(2 ^ (10 * n / counts))
                time = 2 * (nodes * ranks_per_node) ^ (0.2 + steps / 2) + copies * 2 ^ size / 5000
                for (r = 0; r < repeats; r++)
                    printf "collective%d,%s,%d,%d,%d,%.3f\n", c, name, nodes, ranks_per_node, 2 ^ size, time * (1 + rand() / 20)
            }
        }
    }'
}

for grid in "3 5 2" "10 20 5" "40 25 1"; do
    # shellcheck disable=SC2086 # three arguments
    generate_results $grid >"$scratch/results.csv"
    rows=$(($(wc -l <"$scratch/results.csv") - 1))
    command time -f "$rows rows (node counts, algorithms, repeats: $grid): %e s, %U s of CPU, %M KiB" \
        "$colltune" fit "$scratch/results.csv" --out "$scratch/table.json" >/dev/null
done
