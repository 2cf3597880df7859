#!/usr/bin/env bash
# The simulator against the 8-host test cluster, which needs root. The simulated site gets only
# the links' nominal rate; a calibrated one follows for comparison.
set -euo pipefail
source "$(dirname "$0")/common"
testbed=$benches/../tests/testbed
export TESTBED_DIR=$scratch/testbed TESTBED_PHANTOM=0
trap '"$testbed" down; rm -rf "$scratch"' EXIT
cd "$scratch"

cat >suite.toml <<'TOML'
collectives = ["allreduce", "bcast"]
algorithms = [
    "ring:segment=0", "recursive-doubling", "rabenseifner:segment=0", "torus2d:columns=4",
    "binomial:segment=0", "chain:segment=128KiB",
]
nodes = [8]
ranks_per_node = [2]
bytes = ["256KiB", "1MiB"]
max_time = "1.2s"
TOML
cat >nominal.toml <<'TOML'
kind = "simulated"
[network]
shape = "switch"
bandwidth = "200Mbit/s"
eager_limit = "8MiB"
TOML

"$testbed" up 8 200mbit
"$testbed" run "$colltune" run suite.toml --site slurm --out measured
"$colltune" calibrate measured/results.csv --site nominal.toml --check --errors errors.csv
cat errors.csv
"$colltune" calibrate measured/results.csv --site nominal.toml --out fitted.toml
