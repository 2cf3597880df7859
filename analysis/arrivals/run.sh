#!/usr/bin/env bash
# Reruns the study and prints its tables. With `simulated` or `measured`, only that half.
# The measured half needs root, for the test cluster.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
# shellcheck source=benches/common
source "$here/../../benches/common"
testbed=$here/../../tests/testbed

# run_study SUITE COLUMN SITE [PREFIX...]: a row for each algorithm and a column for each pattern, in
# milliseconds, with each pattern's best in bold.
run_study() {
    "${@:4}" "$colltune" run "$here/$1.toml" --site "$3" --out "$scratch/$1" >&2
    printf '\n%s, %s:\n\n' "$1" "$2"
    awk -F, -v column="$2" -v listed="$(sed -n '/^arrivals/{s/.*= //; s/[]["]//g; p}' "$here/$1.toml")" '
        BEGIN { columns = split(listed, patterns, ", ") }
        NR == 1 { for (i = 1; i <= NF; i++) column_index[$i] = i; next }
        $column_index[column] != "" {
            algorithm = $column_index["algorithm"]; pattern = $column_index["arrival"]; ms = $column_index[column] / 1e3
            if (!(algorithm in known)) { known[algorithm]; algorithms[++rows] = algorithm }
            if (!(pattern in best) || ms < best[pattern]) best[pattern] = ms
            time[algorithm, pattern] = ms
        }
        END {
            for (c = 1; c <= columns; c++) { head = head " `" patterns[c] "` |"; rule = rule "--:|" }
            print "| |" head "\n|---|" rule
            for (r = 1; r <= rows; r++) {
                printf "| `%s` |", algorithms[r]
                for (c = 1; c <= columns; c++) {
                    ms = time[algorithms[r], patterns[c]]
                    printf ms == "" ? " |" : ms == best[patterns[c]] ? " **%.1f** |" : " %.1f |", ms
                }
                print ""
            }
        }' "$scratch/$1/results.csv"
}

if [[ ${1:-} != measured ]]; then
    run_study fat-tree latency_us fat-tree
    run_study two-sites latency_us two-sites
fi
if [[ ${1:-} != simulated ]]; then
    export TESTBED_DIR=$scratch/testbed
    trap '"$testbed" down >&2; rm -rf "$scratch"' EXIT
    "$testbed" up 8 200mbit >&2
    run_study hosts-allreduce latency_us slurm "$testbed" run
    run_study hosts-allgather elapsed_us slurm "$testbed" run
fi
