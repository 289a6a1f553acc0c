#!/usr/bin/env bash
# Runs seqjax on a Cloud TPU VM that exists already. docs/devices.md has the details.
#   launch/tpu_vm.sh NAME ZONE install
#   launch/tpu_vm.sh NAME ZONE train_lm --dataset=ptb --workdir=runs/ptb
#   launch/tpu_vm.sh NAME ZONE follow | stop
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

if [[ $# -lt 3 ]]; then
  echo "usage: $0 NAME ZONE install | follow | stop | COMMAND [--flag=value ...]" >&2
  exit 2
fi
name=$1 zone=$2
shift 2

# These run on a worker, in ~/seqjax. A job's folder has its output, its log and at last its exit status.
# Its processes hold a lock on that folder.
is_running() {
  [[ -d $1 ]] && ! flock --nonblock --shared "$1" true
}

start() {
  local job=jobs/$1
  shift
  # After a lost connection gcloud sends its command again, which must then only follow.
  if [[ ! -d $job ]]; then
    if is_running jobs/latest; then
      echo "error: a job is running already. Follow it, or stop it" >&2
      return 2
    fi
    mkdir -p "$job" && touch "$job/output" "$job/log" && ln -sfn "${job#jobs/}" jobs/latest
    # In a session of its own, and with none of the connection's streams, it outlives the connection.
    # shellcheck disable=SC2016,SC2094 # The inner shell expands these, and the folder is only locked.
    { flock 9 && setsid --fork bash -c '"$@" & echo $! >"$0/pid"; wait $!; echo $? >"$0/status"' "$job" "$@"; } \
      9<"$job" </dev/null >"$job/output" 2>"$job/log"
  fi
  follow "$job"
}

follow() {
  local job=${1:-jobs/latest} waiter
  [[ -d $job ]] || { echo "error: no job has been started" >&2 && return 2; }
  flock --shared "$job" true &
  waiter=$!
  tail --lines=+1 --follow --sleep-interval=0.2 --pid="$waiter" "$job/log" >&2 &
  wait
  cat "$job/output"
  [[ -s $job/status ]] || { echo "error: the job was killed. Its command resumes it" >&2 && return 1; }
  return "$(<"$job/status")"
}

stop() {
  is_running jobs/latest || { echo "No job is running." >&2 && return; }
  kill -TERM "$(<jobs/latest/pid)"
  flock --shared jobs/latest tail --lines=2 jobs/latest/log >&2
}

# Usage: on_workers WORKER COMMAND [ARGUMENT ...]. The remote shell splits it again, so each is quoted.
on_workers() {
  local worker=$1
  shift
  gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker="$worker" \
    --command="$(declare -f is_running start follow stop); mkdir -p seqjax && cd seqjax && $(printf '%q ' "$@")"
}

case $1 in
  install)
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    git -C "$root" archive --output="$scratch/seqjax.tar.gz" HEAD
    gcloud compute tpus tpu-vm scp "$scratch/seqjax.tar.gz" "$name:seqjax.tar.gz" --zone="$zone" --worker=all
    on_workers all bash -ec 'tar -xzf ../seqjax.tar.gz; source launch/environment.sh
      create_environment_with_uv; install_seqjax tpu,sweep'
    exit
    ;;
  follow | stop)
    on_workers all "$1"
    exit
    ;;
esac

# Worker 0 is process 0, which has the run directory. These leave the TPU to any job that is running.
if [[ $1 == report || ($1 != train_* && $1 != sweep && " $* " == *" --platform=cpu "*) ]]; then
  on_workers 0 env JAX_PLATFORMS=cpu .venv/bin/seqjax "$@"
  exit
fi

workers=$(gcloud compute tpus tpu-vm describe "$name" --zone="$zone" --format='value(networkEndpoints.len())')
command=(.venv/bin/seqjax "$@" --platform=tpu)
if [[ $workers -gt 1 && $1 == train_* ]]; then
  command+=(--coordinator=auto)
elif [[ $workers -gt 1 ]]; then
  echo "error: $name has $workers workers, and only a training command spans several. To use a run, add --platform=cpu" >&2
  exit 2
fi
if [[ $1 == train_* || $1 == sweep ]]; then
  echo "The job outlives this connection. To return to it, or end it: $0 $name $zone follow | stop" >&2
  command=(start "$(date -u +%Y%m%d-%H%M%S)-$$" "${command[@]}")
fi
on_workers all "${command[@]}"
