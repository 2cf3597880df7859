#!/usr/bin/env bash
# Tunes eight collectives on the 8-host test cluster, and prints the table's validated speedup.
# The arguments are layouts: `even` is one rank a host, and `uneven` is 12 ranks. Needs root and Slurm.
set -euo pipefail
source "$(dirname "$0")/common"

export TESTBED_DIR=$scratch/testbed TESTBED_PHANTOM=0
testbed=$benches/../tests/testbed
trap '"$testbed" down >/dev/null; rm -rf "$scratch"' EXIT
"$testbed" up 8 400mbit >/dev/null
cd "$scratch"

(($#)) || set -- even uneven
for name; do
    case $name in
        even) layout='"8x1"' extra_algorithms= ;;
        uneven) layout='{ nodes = 8, ranks_per_node = 2, ranks = 12 }'
            extra_algorithms='"hierarchical-ring:segment=0", "hierarchical-direct:segment=0"' ;;
    esac
    cat >"$name.toml" <<END
collectives = ["allreduce", "reduce", "bcast", "allgather", "reduce_scatter_block", "alltoall", "gather", "scatter"]
algorithms = ["direct:segment=0", "ring:segment=0", "chain:segment=16KiB", $extra_algorithms]
layouts = [$layout]
bytes = ["64KiB", "128KiB"]
min_repetitions = 5
max_time = "200ms"
END
    echo "$name:"
    "$testbed" run "$colltune" tune "$name.toml" --site slurm --out "$name" | sed '/^$/,$d'
done
