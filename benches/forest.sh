#!/usr/bin/env bash
# `forest` beside the default and the bound: on simulated GPU servers, and on the test cluster with
# unequal links, which needs root. Arguments choose among: simulated, racks, slow-host.
set -euo pipefail
source "$(dirname "$0")/common"
tests=$benches/../tests
export TESTBED_DIR=$scratch/testbed TESTBED_PHANTOM=0
cd "$scratch"

print_results() { # CAMPAIGN
    echo "== $1"
    awk -F, 'NR == 1 { for (i = 1; i <= NF; i++) column_index[$i] = i; next }
        { printf "%-15s %10d B  %-36s %9.2f ms  %5.1f%% of the bound\n", $column_index["collective"],
            $column_index["bytes"], $column_index["algorithm"], $column_index["latency_us"] / 1e3, 100 * $column_index["share_of_bound"] }' \
        "$1/results.csv"
}

simulated() {
    printf 'kind = "simulated"\n[network]\nshape = "net.json"\nlatency = "1us"\n' >site.toml
    cat >suite.toml <<EOF
collectives = ["allgather"]
algorithms = ["default", "forest:chunk=256KiB"]
bytes = ["16MiB", "128MiB", "1GiB"]
EOF
    for server in a100 mi250; do
        "$tests/make-topology" $server 2 >net.json
        "$colltune" run suite.toml --site site.toml --out "simulated-$server" &>log
        print_results "simulated-$server"
    done
}

# Measures on eight hosts at 400 Mbit/s, once the script on standard input has changed the network.
run_on_cluster() { # CAMPAIGN
    trap '"$tests/testbed" down >/dev/null; rm -rf "$scratch"' EXIT
    "$tests/testbed" up 8 400mbit </dev/null >/dev/null
    "$tests/testbed" run bash -e
    cat >suite.toml <<EOF
collectives = ["allgather", "reduce_scatter_block", "allreduce", "bcast"]
algorithms = ["default", "forest:chunk=32KiB"]
nodes = [8]
ranks_per_node = [1]
bytes = ["1MiB"]
max_time = "1s"
EOF
    "$tests/testbed" run "$colltune" run suite.toml --site site.toml --out "$1" &>log
    "$tests/testbed" down >/dev/null
    print_results "$1"
}

# Two racks of four hosts, with 100 Mbit/s between them.
racks() {
    cat >topology.conf <<EOF
SwitchName=a Nodes=n[1-4] LinkSpeed=400mbit
SwitchName=b Nodes=n[5-8] LinkSpeed=400mbit
SwitchName=top Switches=a,b LinkSpeed=100mbit
EOF
    printf 'kind = "slurm"\ntopology = "topology.conf"\n' >site.toml
    run_on_cluster racks <<'EOF'
ip link add rack mtu 9000 up type bridge
ip link add left mtu 9000 type veth peer name right mtu 9000
ip link set left master eth0 up
for port in right port{5..8}; do ip link set $port master rack up; done
for end in left right; do tc qdisc add dev $end root tbf rate 100mbit burst 20kb limit 16mb; done
EOF
}

# One switch, whose last host has 100 Mbit/s each way.
slow-host() {
    "$tests/make-topology" star 400mbit{,,,,,,} 100mbit >net.json
    printf 'kind = "slurm"\ntopology = "net.json"\n' >site.toml
    run_on_cluster slow-host <<'EOF'
tc qdisc change dev port8 root tbf rate 100mbit burst 20kb limit 16mb
tc -n n8 qdisc change dev eth0 root tbf rate 100mbit burst 20kb limit 16mb
EOF
}

(($#)) || set -- simulated racks slow-host
for part; do
    case $part in
        simulated | racks | slow-host) "$part" ;;
        *) echo "unknown part: $part" >&2 && exit 2 ;;
    esac
done
