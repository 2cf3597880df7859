#!/usr/bin/env bash
# Open MPI's all-reduce on the test cluster: the time to sweep its algorithms on 4 and 8 ranks, in 9
# sizes to 256 KiB with 3 or more repeats, and the speedup of exported rules from 64 KiB up. Needs root.
set -euo pipefail
source "$(dirname "$0")/common"
testbed=$benches/../tests/testbed
export TESTBED_DIR=$scratch/testbed
trap '"$testbed" down; rm -rf "$scratch"' EXIT
cd "$scratch"

cat >suite.toml <<'END'
collectives = ["allreduce"]
algorithms = ["default", "openmpi/basic_linear", "openmpi/nonoverlapping",
    "openmpi/recursive_doubling", "openmpi/ring", "openmpi/segmented_ring", "openmpi/rabenseifner"]
nodes = [4, 8]
ranks_per_node = [1]
bytes = { from = "4B", to = "256KiB", factor = 4 }
min_repetitions = 3
max_time = "50ms"
END

run_on_cluster() { "$testbed" run salloc --quiet --nodes 8 "$colltune" "$@"; }

"$testbed" up 8 200mbit >/dev/null
TIMEFORMAT='The sweep took %1R s.'
time run_on_cluster run suite.toml --out sweep
sed 's/^bytes.*/bytes = { from = "64KiB", to = "512KiB", factor = 2 }/' suite.toml >long.toml
run_on_cluster tune long.toml --out tuned >/dev/null
cat tuned/export/summary.txt
