#!/usr/bin/env bash
# All-reduce on two ranks: the runtime against each size's fastest of all MPI libraries, and against
# the lower bound, which is one core-to-core cache line transfer or one memcpy, whichever is longer.
#
# tests/other-mpis installs the libraries that are missing under $MPIS. TABLE names a table to use
# instead of tuning, and ROUNDS is the number of interleaved rounds.
set -euo pipefail
source "$(dirname "$0")/common"
mpis=$(realpath -m "${MPIS:-$benches/../target/mpis}")
MPICC=mpicc.mpich "$benches/../scripts/prepare" build
MPIS=$mpis "$benches/../tests/other-mpis" --install-only

table=${TABLE:-$scratch/tuned/table.json}
if [[ ! -e $table ]]; then
    echo 'collectives = "allreduce"' >"$scratch/suite.toml"
    "$colltune" tune "$scratch/suite.toml" --out "$scratch/tuned" >/dev/null
fi

# run_tool LIBRARY TOOL ARGUMENTS...
run_tool() {
    case $1 in
        openmpi4) "$2.openmpi" "${@:3}" ;;
        mpich4) "$2.mpich" "${@:3}" ;;
        *) OMPI_CC=gcc MPICH_CC=gcc I_MPI_ROOT=$mpis/$1 I_MPI_FABRICS=shm PATH=$mpis/$1/bin:$PATH \
            LD_LIBRARY_PATH=$mpis/$1/lib "$mpis/$1/bin/$2" "${@:3}" ;;
    esac
}

libraries=(openmpi4 openmpi5 mpich4 mpich5 mvapich intel)
for library in "${libraries[@]}"; do
    run_tool "$library" mpicc -O2 "$benches/interleaved_ab.c" -o "$scratch/$library"
done
mpicc -O2 "$benches/interleaved_ab.c" -o "$scratch/colltune"

for ((round = 0; round < ${ROUNDS:-3}; round++)); do
    mpirun -np 2 "$colltune" exec --table "$table" -- "$scratch/colltune" 10 allreduce | sed 's/^/colltune,/'
    for library in "${libraries[@]}"; do
        bind=(--bind-to core)
        [[ $library != intel ]] || bind=()
        run_tool "$library" mpirun "${bind[@]}" -np 2 "$scratch/$library" 10 allreduce | sed "s/^/$library,/"
    done
done | awk -F, '
    function update_min(array, key, value) { if (!(key in array) || value < array[key]) { array[key] = value; return 1 } }
    $2 != "allreduce" { next }
    { cell = sprintf("%-4s %8d", $4, $3) }
    $1 == "colltune" { update_min(colltune, cell, $7); update_min(limit, cell, $8 > $9 ? $8 : $9); next }
    { if (update_min(best, cell, $6)) fastest_library[cell] = $1; if (!seen[cell, $1]++) libraries[cell]++ }
    END {
        print "cores   bytes    ours_ns fastest_ns library   of speed-up over_limit"
        for (cell in colltune) if (cell in best) {
            printf "%s %10d %10d %-9s %2d %7.2fx %9.2fx\n", cell, colltune[cell], best[cell], fastest_library[cell],
                libraries[cell], best[cell] / colltune[cell], colltune[cell] / limit[cell] | "sort"
            logs[substr(cell, 1, 4)] += log(best[cell] / colltune[cell]); cells[substr(cell, 1, 4)]++
        }
        close("sort")
        for (state in cells) printf "%s: %.2fx over %d sizes\n", state, exp(logs[state] / cells[state]), cells[state]
    }'

# Intel MPI has MPICH's binary interface, so a runtime built on that serves Intel's own benchmark.
MPICC=mpicc.mpich cargo build --quiet --release --manifest-path "$benches/../preload/Cargo.toml" \
    --target-dir "$mpis/target-mpich"
ln -s "$mpis/intel/lib/libmpi.so.12" "$scratch/libmpich.so.12"
for ((round = 0; round < ${ROUNDS:-3}; round++)); do
    for runtime in "" "$mpis/target-mpich/release/libcolltune_preload.so"; do
        run_tool intel mpirun -np 2 env LD_LIBRARY_PATH="$scratch:$mpis/intel/lib" LD_PRELOAD="$runtime" \
            COLLTUNE_FORCE=allreduce=direct IMB-MPI1 Allreduce -msglog 3:24 |
            awk '$1 ~ /^[1-9][0-9]*$/ { logs += log($4); sizes++ } END { printf "%g ", logs / sizes }'
    done | awk '{ printf "IMB-MPI1 Allreduce, 8 B to 16 MiB: %.2fx Intel MPI\n", exp($1 - $2) }'
done
