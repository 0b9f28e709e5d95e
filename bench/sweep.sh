#!/usr/bin/env bash
# The sweep of docs/performance.md. Results go to the folder $1.
set -euo pipefail
out=${1:?name a folder for the results}
run() {
  name=$1
  shift
  kronos-rt bench "$@" --output "$out/$name.json"
}
run headline 400/24/10 --seconds 10
run small 400/24/1 400/1/10 90/10/10 --seconds 3
run small-wide 488/24/32 137/7/3/13 400/24/1000 512/24/10 --no-reference --runs 1 --seconds 2
run compat 400/120/1 --interface compat --seconds 2
run compat-small 400/24/10 --interface compat --no-reference --seconds 2
run mini 400/24/10 2024/24/10 33/5/1 --shape mini --no-reference --seconds 2
run base 400/24/10 --shape base --no-reference --seconds 2
run demo 400/24/10 --model demo --no-reference --seconds 2
run precisions 400/24/10 --precision float32,int16,int8 --no-reference --seconds 3
run stream-refreshed --interface stream --refresh --runs 1000 --seconds 0
run stream-precisions --interface stream --refresh --precision int16,int8 --runs 1000 --seconds 0 --no-reference
run stream-wide 400/24/10 400/1/1000 400/1/10/100 --interface stream --refresh --no-reference --seconds 2
