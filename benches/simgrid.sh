#!/usr/bin/env bash
# The simulator against SimGrid: `agreement`, `speed`, or by default both.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/prepare simgrid
cargo bench --quiet --bench simgrid -- "$@"
