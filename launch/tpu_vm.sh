#!/usr/bin/env bash
# Runs seqjax on every worker of a Cloud TPU VM that exists already. docs/devices.md has the details.
#   launch/tpu_vm.sh NAME ZONE install
#   launch/tpu_vm.sh NAME ZONE train_lm --dataset=ptb --workdir=runs/ptb
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

if [[ $# -lt 3 ]]; then
  echo "usage: $0 NAME ZONE install | COMMAND [--flag=value ...]" >&2
  exit 2
fi
name=$1 zone=$2
shift 2

on_workers() {
  gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker="$1" --command="$2"
}

if [[ $1 == install ]]; then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  git -C "$root" archive --output="$scratch/seqjax.tar.gz" HEAD
  gcloud compute tpus tpu-vm scp "$scratch/seqjax.tar.gz" "$name:seqjax.tar.gz" --zone="$zone" --worker=all
  on_workers all "mkdir -p seqjax && tar -xzf seqjax.tar.gz -C seqjax &&
    bash -c 'source seqjax/launch/environment.sh && install_seqjax tpu,sweep'"
  exit
fi

workers=$(gcloud compute tpus tpu-vm describe "$name" --zone="$zone" --format='value(networkEndpoints.len())')
flags=(--platform=tpu) where=all
if [[ $1 == report ]]; then
  flags=() where=0
elif [[ $workers -gt 1 && $1 == train_* ]]; then
  flags+=(--coordinator=auto)
elif [[ $workers -gt 1 ]]; then
  echo "error: $name has $workers workers, and only a training command spans several" >&2
  exit 2
fi
# The remote shell splits the command again, so each argument is quoted.
on_workers "$where" "cd seqjax && $(printf '%q ' .venv/bin/seqjax "$@" ${flags[@]+"${flags[@]}"})"
