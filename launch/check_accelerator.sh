#!/usr/bin/env bash
# Tests, trains and benchmarks on a GPU or TPU in under 10 minutes, and leaves one JSON file.
# Usage: launch/check_accelerator.sh [--output=accelerator.json]
set -euo pipefail
source "$(dirname "$0")/environment.sh"

# Accelerator machines often come with a JAX that matches their drivers, and with no network.
python=${PYTHON:-python3}
probe='import jax
assert jax.default_backend() != "cpu", "JAX finds no accelerator"
from filelock import SoftFileLease
import flax, matplotlib, optax, orbax.checkpoint, pandas, pooch, psutil, rich, safetensors, tensorboardX, tokenizers
import hypothesis, pytest, pytest_timeout, xdist'
if ! lack=$("$python" -c "$probe" 2>&1); then
  echo "Not using $python as it is (${lack##*$'\n'})" >&2
  if command -v nvidia-smi >/dev/null; then
    install_seqjax test,cuda
  elif compgen -G '/dev/accel*' >/dev/null || compgen -G '/dev/vfio/[0-9]*' >/dev/null; then
    create_environment_with_uv
    install_seqjax test,tpu
  else
    install_seqjax test
  fi
  python=python
fi
PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" "$root/launch/check_accelerator.py" "$@"
