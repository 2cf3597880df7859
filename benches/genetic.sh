#!/usr/bin/env bash
# The genetic search against exhaustive and random search, on 512 simulated nodes, over ten seeds.
# Arguments, all optional: SITE COLLECTIVE SIZE.
set -euo pipefail
source "$(dirname "$0")/common"
site=${1:-nurion} collective=${2:-allreduce} size=${3:-256KiB}

# Prints the latency of each algorithm that a search evaluated. Arguments: a seed, then options.
run_search() {
    printf 'collectives = ["%s"]\nnodes = [512]\nbytes = ["%s"]\nseed = %d\n' \
        "$collective" "$size" "$1" >"$scratch/suite.toml"
    "$colltune" tune "$scratch/suite.toml" --site "$site" --genetic "${@:2}" --out "$scratch/$1" >/dev/null
    awk -F, 'NR > 1 && $2 != "default" && $7 != "" { print $7 }' "$scratch/$1/results.csv"
}
print_min() { awk 'NR == 1 || $1 < min { min = $1 } END { print min }'; }

run_search 0 --evaluations 40000 >"$scratch/all"
candidates=$(wc -l <"$scratch/all")
evaluations=$((candidates / 20))
echo "Simulated $site, $collective of $size on 512 nodes: $evaluations of $candidates candidates"
for seed in {1..10}; do
    genetic=$(run_search "$seed" --evaluations $evaluations | print_min)
    random=$(awk -v seed="$seed" 'BEGIN { srand(seed) } { print rand(), $1 }' "$scratch/all" |
        sort -g | awk -v count=$evaluations 'NR <= count { print $2 }' | print_min)
    echo "$seed $genetic $random"
done | awk -v best="$(print_min <"$scratch/all")" '{
    printf "seed %2d: genetic %.3f, random %.3f times the best\n", $1, $2 / best, $3 / best
    missed += $2 > 1.02 * best
    margin += $3 - $2
} END { exit missed || margin <= 0 || NR < 10 }'
