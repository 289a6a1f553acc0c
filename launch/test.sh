#!/usr/bin/env bash
# Runs the tests. Further arguments go to pytest: launch/test.sh tests/test_conformance.py -k lstm
# Comparisons with PyTorch are skipped unless it is installed in .venv.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
install_seqjax test
cd "$root"
exec python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal "$@"
