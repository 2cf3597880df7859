#!/usr/bin/env bash
# The shipped workloads on this machine: OpenBLAS and the reference BLAS against their bounds, and
# the GA on two of PoCL's devices. Arguments choose among: openblas, reference, ga.
set -euo pipefail
source "$(dirname "$0")/common"
cd "$scratch"

compare_with_bounds() { # NAME LIBRARY
    COLLTUNE_BLAS=$2 "$colltune" run blas --out "$1"
    # No field up to this column holds a comma.
    awk -F, 'NR == 1 { for (i = 1; i <= NF; i++) column_index[$i] = i; next }
        $column_index["efficiency"] > max_efficiency { max_efficiency = $column_index["efficiency"] }
        END { printf "The highest efficiency is %.2f; none should exceed 1.05.\n", max_efficiency }' "$1/compute.csv"
}

openblas() { compare_with_bounds openblas libopenblas.so.0; }
reference() { compare_with_bounds reference "$(echo /usr/lib/*/blas/libblas.so.3)"; }

ga() {
    OCL_ICD_VENDORS=pocl.icd POCL_DEVICES="pthread pthread" "$colltune" run ga --out ga
    cut -d, -f2-4,19-21 ga/compute.csv
}

(($#)) || set -- openblas reference ga
for part; do
    echo "== $part"
    time "$part"
done
