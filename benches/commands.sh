#!/usr/bin/env bash
# The wall time of the read-only commands, on 10,000 to 1,000,000 rows of results.
set -euo pipefail
source "$(dirname "$0")/common"
cd "$scratch"

# generate_results NODE_COUNTS: ten collectives x 25 sizes x 20 algorithms on each, with synthetic times.
generate_results() {
    awk -v counts="$1" 'BEGIN {
        print "collective,algorithm,nodes,ranks_per_node,bytes,latency_us,latency_low_us,latency_high_us"
        for (c = 0; c < 10; c++) for (n = 2; n < counts + 2; n++) for (s = 0; s < 25; s++) for (a = 0; a < 20; a++) {
            time = ((1 + a) * log(n) + 2^s / (1000 + 200 * a)) * (1 + rand() / 20)
            printf "c%d,%s,%d,1,%d,%g,%g,%g\n", c, a ? "a" a : "default", n, 2^s, time, 0.98 * time, 1.02 * time
        }
    }'
}

# time_command ROUNDS ARGUMENTS...
time_command() {
    local min_us=0 start round elapsed_us
    for ((round = 0; round < $1; round++)); do
        start=${EPOCHREALTIME/./}
        "$colltune" "${@:2}" >/dev/null
        elapsed_us=$((${EPOCHREALTIME/./} - start))
        ((min_us && min_us < elapsed_us)) || min_us=$elapsed_us
    done
    printf '%8.1f ms  %s\n' "${min_us}e-3" "${*:2}"
}

generate_results 2 >10k.csv
generate_results 20 >100k.csv
generate_results 200 >1M.csv
"$colltune" run quick --site switch --out campaign >/dev/null
"$colltune" fit 10k.csv --out table.json >/dev/null

time_command 5 --version
time_command 5 algorithms --csv
time_command 5 status campaign
time_command 5 select table.json --collective c1 --nodes 3 --bytes 4k
time_command 3 select table.json --queries 100k.csv
time_command 5 export table.json --format c-header --out export
for rows in 10k 100k 1M; do
    time_command 1 report $rows.csv --out report.html
    echo "             $(($(stat -c %s report.html) / 1000)) kB"
done
time_command 1 report 1M.csv --against 1M.csv --out report.html
