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
run small 400/24/1 400/1/10 90/10/10
run small-wide 488/24/32 137/7/3/13 400/24/1000 90/10/10/300 --no-reference --runs 1
run small-sliding 512/24/10 480/96/10 --no-reference --runs 1
run compat 400/120/1 --interface compat
run mini 400/24/10 2024/24/10 33/5/1 90/10/10/50 --shape mini --no-reference --seconds 3
run base 400/24/10 211/13/3 --shape base --no-reference --seconds 3
run demo 400/24/10 --model demo --no-reference --seconds 3
for shape in mini small base; do
  run "compat-$shape" 400/24/10 --interface compat --shape $shape --no-reference --seconds 3
  run "stream-$shape" 400/1/10 211/5/32/7 --interface stream --shape $shape --no-reference --seconds 3
  run "stream-refreshed-$shape" 400/1/10 --interface stream --refresh --shape $shape --no-reference --seconds 3
done
run precisions 400/24/10 --precision float32,int16,int8 --no-reference
run stream-tail --interface stream --precision float32,int8 --runs 10000 --no-reference --plot "$out/stream-tail.png"
run stream-symbols --interface stream --symbols 1,20,100 --no-reference
