#!/usr/bin/env bash
# The speedup of arrival-aware algorithms on the 8-host test cluster, and their overhead when
# arrivals are balanced. Needs root. Arguments choose among `suites unmodified balanced`.
set -euo pipefail
source "$(dirname "$0")/common"
testbed=$benches/../tests/testbed
export TESTBED_DIR=$scratch/testbed
trap '"$testbed" down >/dev/null; rm -rf "$scratch"' EXIT
"$testbed" up 8 200mbit >/dev/null
cd "$scratch"
mpicc -O2 -I "$benches/../include" "$benches/../tests/programs/skewed_arrivals.c" -o skewed

# run_suite COLLECTIVE BYTES PATTERN COLUMN ALGORITHMS
run_suite() {
    cat >"$1.toml" <<SUITE
collectives = ["$1"]
bytes = ["$2"]
arrivals = ["$3"]
algorithms = ["default", "ring:segment=0", $5]
nodes = [8]
ranks_per_node = [1]
min_repetitions = 7
max_repetitions = 7
energy = false
SUITE
    "$testbed" run "$colltune" run "$1.toml" --site slurm --out "$1" >"$1.log" 2>&1 ||
        { cat "$1.log" >&2; exit 1; }
    echo "$1 of $2, $3: $4"
    awk -F, -v column="$4" 'NR == 1 { for (i = 1; i <= NF; i++) column_index[$i] = i; next }
        { names[NR] = $column_index["algorithm"]; us[names[NR]] = $column_index[column] }
        END {
            for (row = 2; row <= NR; row++)
                printf "  %-20s %6.1f ms  %.2fx default  %.2fx ring\n", names[row], us[names[row]] / 1e3,
                    us["default"] / us[names[row]], us["ring"] / us[names[row]]
        }' "$1/results.csv"
}

# run_program RANKING COLLECTIVE BYTES STEPS DELAY_MS MODE: prints latency and elapsed time.
run_program() {
    cat >table.json <<TABLE
{"version": 1, "source": "measured", "collectives": {"$2": [{"measured": true,
 "layout": {"nodes": 8, "ranks_per_node": 1, "ranks": 8},
 "rules": [{"from_bytes": 0, "ranking": [$1, "default"]}]}]}}
TABLE
    "$testbed" run salloc --quiet -N 8 "$mpirun" -np 8 --map-by node \
        "$colltune" exec --table table.json -- ./skewed "${@:2}"
}

# compare_with_ring ALGORITHM ARGUMENTS...: the ring alone, and then with the algorithm ranked before it.
compare_with_ring() {
    echo "$(run_program '"ring"' "${@:2}") $(run_program "\"$1\", \"ring\"" "${@:2}")" |
        awk -v name="$2, $1, $6" '{
            printf "  %-38s latency %6.1f ms, %.3fx ring   elapsed %6.1f ms, %.3fx ring\n",
                name, $3 / 1e3, $1 / $3, $4 / 1e3, $2 / $4 }'
}

suites() {
    run_suite allreduce 1MiB one-late:150ms latency_us '"prr", "stragglar:segment=0", "stragglar:segment=32KiB", "slt:segment=8KiB"'
    run_suite allgather 256KiB one-late:73ms elapsed_us '"bdr:segment=8KiB", "early-ring:segment=8KiB"'
}

unmodified() {
    echo "The same under colltune exec, predicted from history"
    compare_with_ring slt:segment=8KiB allreduce 1048576 15 150 plain
    compare_with_ring early-ring allgather 262144 15 73 plain
}

balanced() {
    echo "Balanced arrivals under colltune exec"
    for mode in plain prepared; do
        compare_with_ring slt:segment=8KiB allreduce 1048576 21 0 $mode
        compare_with_ring early-ring allgather 262144 21 0 $mode
    done
}

(($#)) || set -- suites unmodified balanced
for part; do "$part"; done
