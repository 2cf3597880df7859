#!/usr/bin/env bash
# Measures the time to plan a Clairvoyant reduce of 512 segments on 512 ranks.
set -euo pipefail
cd "$(dirname "$0")/.."
cargo bench --quiet --bench clairvoyant
