#!/usr/bin/env bash
# The regret of a table that was tuned for a small fraction of a simulated sweep, in all of its cells.
set -euo pipefail
source "$(dirname "$0")/common"

cat >"$scratch/suite.toml" <<'END'
collectives = ["allreduce", "bcast", "allgather"]
nodes = [4, 6, 8, 16, 24, 32, 64, 128]
bytes = { from = "8B", to = "2MiB", factor = 4 }
END

# Queries the table for each row's cell, then compares its choice, and the default, with the best.
compute_regret() {
    sed '1s/algorithm/measured/' "$1" >"$scratch/queries.csv"
    "$colltune" select "$2" --queries "$scratch/queries.csv" 2>/dev/null | awk -F, 'NR > 1 && $7 != "" {
        cell = $1 FS $3 FS $6
        if (!(cell in best) || $7 < best[cell]) best[cell] = $7
        if ($2 == "default") baseline[cell] = $7
        if ($2 == $NF) chosen[cell] = $7
    } END {
        for (cell in baseline) {
            cells++
            table += log((cell in chosen ? chosen[cell] : baseline[cell]) / best[cell])
            library += log(baseline[cell] / best[cell])
        }
        printf "regret %.3f (default %.3f) in %d cells\n", exp(table / cells), exp(library / cells), cells
    }'
}

for site in nurion torus dragonfly; do
    "$colltune" run "$scratch/suite.toml" --site $site --out "$scratch/$site" >/dev/null
    for budget in 1% 5%; do
        "$colltune" tune --site "replay:$scratch/$site/results.csv" --budget $budget --out "$scratch/$site-tuned" >/dev/null
        echo "simulated $site, $budget: $(compute_regret "$scratch/$site/results.csv" "$scratch/$site-tuned/table.json")"
    done
done
