#!/usr/bin/env bash
# The accuracy of the timing loop and the energy reader.
set -euo pipefail
source "$(dirname "$0")/common"
cd "$scratch"

# measure NAME: runs the suite on standard input, with the time limit of `colltune tune`.
measure() {
    cat - <(echo 'max_time = "10ms"') >"$1.toml"
    "$colltune" run "$1.toml" --out "$1" >"$1.log" 2>&1 || { cat "$1.log" >&2; exit 1; }
}

# process_rows NAME PROGRAM: runs an awk program over the results, with f("column") for a field.
process_rows() {
    awk -F, 'function f(name) { return $column_index[name] }
        NR == 1 { for (i = 1; i <= NF; i++) column_index[$i] = i; next }'"$2" "$1/results.csv"
}

echo "Calls of known length, on one rank"
mpicc -O2 -shared -fPIC "$benches/fixed_latency_shim.c" -o fixed_latency_shim.so
# A suite needs two ranks, so this writes the launch file directly.
shape='"shape": {"nodes": 1, "ranks_per_node": 1, "ranks": 1}'
tasks=$(printf '{"algorithm": "default", "cell": {"collective": "bcast", '"$shape"', "bytes": %d,
    "arrival": "", "datatype": "", "op": "", "placement": "", "buffers": ""}},' 480 492 528 4800)
cat >known.json <<LAUNCH
{"version": 1, $shape, "job": "", "results": "known/results.csv", "tasks": [${tasks%,}],
 "settings": {"precision": 0.005, "max_time_s": 0.01, "energy": false}}
LAUNCH
mpirun -np 1 env LD_PRELOAD="$scratch/fixed_latency_shim.so" STEP_FILE=step "$colltune" worker known.json
process_rows known '{ printf "  true %7.1f ns   measured %7.1f ns (%.1f to %.1f)\n", f("bytes") / 4 * '"$(<step)"',
    1e3 * f("latency_us"), 1e3 * f("latency_low_us"), 1e3 * f("latency_high_us") }'

echo "Two names for one schedule, on two ranks"
measure identical <<SUITE
collectives = ["allreduce"]
algorithms = ["direct:segment=0", "recursive-doubling"]
ranks_per_node = [2]
bytes = { from = "8B", to = "16MiB", factor = 2 }
energy = false
SUITE
process_rows identical '{ accepted += f("repetitions"); missed += f("missed_starts") }
    f("bytes") in first { ratio = f("latency_us") / first[f("bytes")]
        print 100 * (ratio > 1 ? ratio - 1 : 1 / ratio - 1) >"differences" }
    { first[f("bytes")] = f("latency_us") }
    END { printf "  %.1f%% of starts missed\n", 100 * missed / (accepted + missed) }'
sort -g differences | awk '{ d[NR] = $1 }
    END { printf "  they differ by %.1f%% in the median of %d sizes, and %.1f%% at most\n", d[int((NR + 1) / 2)], NR, d[NR] }'

echo "A package at 100 W that wraps every 0.15 s"
zone=sys/class/powercap/intel-rapl:0
mkdir -p $zone
echo package-0 >$zone/name
echo 15000000 >$zone/max_energy_range_uj
touch powered
while [[ -e powered ]]; do
    printf '%08d\n' $((${EPOCHREALTIME//[.,]/} * 100 % 15000000)) 1<>$zone/energy_uj
    sleep 0.002
done &
COLLTUNE_SYSFS=$scratch/sys measure energy <<SUITE
collectives = ["allreduce"]
algorithms = ["default"]
ranks_per_node = [2]
bytes = ["8B", "64KiB", "16MiB"]
SUITE
rm powered
wait
process_rows energy '{ printf "  %9d B: %.1f W, idle %.1f W\n", f("bytes"), f("power_w"), f("idle_power_w") }'
