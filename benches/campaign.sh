#!/usr/bin/env bash
# The duration of `tune`, and a ring on the test cluster against its bandwidth bound. The ring needs
# root and Slurm, and is skipped without them.
set -euo pipefail
source "$(dirname "$0")/common"

tune() {
    SECONDS=0
    "$colltune" tune --out "$scratch/tune" | grep 'geometric mean'
    echo "tune with no argument: $SECONDS s on $(nproc) cores"
}

ring() (
    if ((EUID != 0)) || ! command -v sbatch >/dev/null; then
        echo "ring on the test cluster: skipped, since it needs root and Slurm"
        return
    fi
    export TESTBED_DIR=$scratch/testbed TESTBED_PHANTOM=0
    testbed=$benches/../tests/testbed
    trap '"$testbed" down >/dev/null' EXIT
    "$testbed" up 8 200mbit >/dev/null
    cd "$scratch"
    cat >ring.toml <<'END'
collectives = "allreduce"
algorithms = ["default", "ring:segment=0"]
layouts = "8x1"
bytes = "1MiB"
min_repetitions = 15
END
    "$testbed" run "$colltune" run ring.toml --site slurm --out ring &>/dev/null
    # Each rank sends 2 (n - 1) / n of the vector.
    awk -F, 'BEGIN { predicted = 2 * 7 / 8 * 2^20 / 25e6 * 1e3 } NR > 1 {
        printf "1 MiB %s on 8 hosts: %.1f ms, %.3f of the %.1f ms that the links allow\n",
            $2, $7 / 1e3, $7 / 1e3 / predicted, predicted }' ring/results.csv
)

case ${1:-all} in
    tune | ring) "$1" ;;
    *) tune; ring ;;
esac
