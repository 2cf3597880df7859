#!/usr/bin/env bash
# CPU time and tree depth of `colltune synthesize`, writing the file included.
# Arguments, such as "a100 16", choose other topologies of tests/make-topology.
set -euo pipefail
source "$(dirname "$0")/common"

(($#)) || set -- "a100 2" "torus 6 6" "fat-tree 4 6 2" "a100 4" "mi250 2" "a100 16" "a100 32" \
    "a100 128" "mi250 64"
TIMEFORMAT='%3U %3S'
for topology; do
    # shellcheck disable=SC2086
    "$benches/../tests/make-topology" $topology >"$scratch/net.json"
    { time "$colltune" synthesize "$scratch/net.json" --out "$scratch/trees.json" >"$scratch/log"; } 2>"$scratch/time"
    printf '%-16s %7.3f s  %s\n' "$topology" "$(awk '{ print $1 + $2 }' "$scratch/time")" "$(tail -1 "$scratch/log")"
done
