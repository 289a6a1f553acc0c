#!/usr/bin/env bash
# Runs the quick tests, or with --all the slow ones too.
# Further arguments go to pytest: launch/test.sh --all tests/test_conformance.py -k lstm
# Comparisons with PyTorch are skipped unless it is installed in .venv.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
install_seqjax test
cd "$root"

selection="not slow"
arguments=()
for argument in "$@"; do
  if [[ $argument == --all ]]; then selection=; else arguments+=("$argument"); fi
done
# Every process that the tests start would otherwise compile seqjax's sources again.
unset PYTHONDONTWRITEBYTECODE
exec python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal -m "$selection" \
  ${arguments[@]+"${arguments[@]}"}
