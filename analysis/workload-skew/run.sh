#!/usr/bin/env bash
# Measures the study on the test cluster, into the directory given (default: a temporary one), and
# rewrites skew.csv, steps.csv and study.svg here. It needs root, Open MPI, OpenBLAS on x86-64, jq
# and gnuplot.
set -euo pipefail
out=$(realpath -m "${1:-$(mktemp -d)}")
colltune=$(realpath "$(command -v "${COLLTUNE:-colltune}")")
here=$(realpath "$(dirname "$0")")
testbed=$here/../../tests/testbed
order=768 bytes=1048576
export TESTBED_DIR=$out/testbed TESTBED_PHANTOM=0 OPENBLAS_NUM_THREADS=1
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
mkdir -p "$out" && cd "$out"

mpicc -O2 "$here/steps.c" -o steps -l:libopenblas.so.0
cat >on-node <<'EOF'
#!/bin/sh
[ "$(hostname)" != n4 ] || export OPENBLAS_CORETYPE=Prescott
exec "$@"
EOF
chmod +x on-node
launcher=(mpirun -N 1 --bind-to none "$out/on-node")
cat >site.toml <<EOF
kind = "local"
blas = "libopenblas.so.0"
launcher = "mpirun -np {ranks} ${launcher[*]:1}"
EOF

trap '"$testbed" down >/dev/null' EXIT
"$testbed" up 4 400mbit >/dev/null
run_in_allocation() { "$testbed" run salloc --quiet --exclusive -N 4 "$@"; }

tune() { # NAME ARRIVALS
    cat >"$1.toml" <<EOF
collectives = "allreduce"
algorithms = ["default", "ring:segment=0", "rabenseifner:radix=2:segment=0", "slt:segment=32KiB", "prr", "stragglar:segment=0"]
nodes = 4
ranks_per_node = 1
bytes = $bytes
arrivals = "$2"
workloads = "blas:dgemm:$order"
time_cap = "3s"
[blas]
padding = 0
EOF
    run_in_allocation "$colltune" run "$1.toml" --site site.toml --out "$1"
    "$colltune" fit "$1/results.csv" --out "$1/table.json"
}
tune balanced balanced
tune skewed "blas:dgemm:$order"

traces=(skewed/jobs/*/*.trace.json)
{
    echo step,n1_ms,n2_ms,n3_ms,n4_ms
    jq -r '.calls | to_entries[] | [.key + 1, (.value.delays_us[] | round / 1000)] | @csv' "${traces[0]}"
} >"$here/skew.csv"

steps() { run_in_allocation "${launcher[@]}" "$@" ./steps $order $bytes 15; }
run_with_table() { steps "$colltune" exec --table "$1/table.json" --reorder-floats --; }
{
    echo run,untuned_ms,balanced_ms,skewed_ms
    for run in 1 2 3 4 5; do
        echo "$run,$(steps),$(run_with_table balanced),$(run_with_table skewed)"
    done
} | tee "$here/steps.csv"
cd "$here" && gnuplot figure.gnuplot
