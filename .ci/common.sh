# Sourced by the check scripts, whose first argument is the development environment's Python.
# It builds the wheel, and moves to a temporary folder that holds the tests but none of the source. So a file that is
# missing from the wheel can't be found in the checkout.
set -euo pipefail
python=$1
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

# Give every install its own --python or --target: by default it would change the development environment.
uv() { "$python" -m uv --quiet "$@"; }

"$python" -m build --outdir dist "$checkout" >build.log 2>&1 || { cat build.log; exit 1; }
wheel=$(echo "$scratch"/dist/*.whl)
cp -r "$checkout"/{tests,docs,pyproject.toml} .
