#!/usr/bin/env bash
# Simulates the study into the directory given (default: a temporary one), and rewrites latencies.csv
# and latency.svg here. The figure needs gnuplot.
set -euo pipefail
out=$(realpath -m "${1:-$(mktemp -d)}")
colltune=$(realpath "$(command -v "${COLLTUNE:-colltune}")")
cd "$(dirname "$0")"
mkdir -p "$out"

for allocation in packed scattered; do
    site=$out/$allocation.toml
    sed "/^\[network\]/a allocation = '$allocation'" ../../jobs/simulated/nurion.toml >"$site"
    "$colltune" run suite.toml --site "$site" --out "$out/$allocation"
done

echo allocation,algorithm,nodes,bytes,latency_us,source >latencies.csv
for allocation in packed scattered; do
    # No field up to these columns holds a comma.
    awk -F, -v OFS=, -v allocation=$allocation '
        NR == 1 { for (i = 1; i <= NF; i++) column_index[$i] = i; next }
        { print allocation, $column_index["algorithm"], $column_index["nodes"], $column_index["bytes"], $column_index["latency_us"], $column_index["source"] }
    ' "$out/$allocation/results.csv" | sort -t, -k2,2 -k4,4n -k3,3n >>latencies.csv
done
gnuplot figure.gnuplot
