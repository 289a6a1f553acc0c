#!/usr/bin/env bash
# A training command on one or more nodes, or a sweep on a job array. docs/devices.md has the details.
#   sbatch --nodes=2 --gpus-per-node=4 launch/slurm.sh train_lm --dataset=ptb --workdir=runs/ptb
#   sbatch --array=1-8 --gpus=1 launch/slurm.sh sweep train_lm --vary_cell=gru,lstm --workdir=runs/cells
#SBATCH --job-name=seqjax
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

fail() {
  echo "error: $1" >&2
  exit 2
}

[[ -n ${SLURM_JOB_ID:-} ]] || fail "submit this with sbatch"
[[ $# -gt 0 ]] || fail "give a seqjax command and its flags"
# Slurm runs a copy of this file, from the directory in which it was submitted.
seqjax=${SEQJAX:-$(command -v seqjax || echo "$PWD/.venv/bin/seqjax")}
[[ -x $seqjax ]] || fail "seqjax is neither on the PATH nor in .venv. Name it in \$SEQJAX"
nodes=${SLURM_JOB_NUM_NODES:-1}
command=("$seqjax" "$@")

# A job keeps its number when it is requeued, and so finds its run again.
named=no
for argument in "$@"; do
  if [[ $argument == --workdir || $argument == --workdir=* ]]; then named=yes; fi
done
if [[ $1 == sweep ]]; then
  [[ $nodes -eq 1 ]] || fail "a sweep's worker takes one node; add workers with --array"
  [[ $named == yes ]] || command+=("--workdir=runs/sweep-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}")
elif [[ -n ${SLURM_ARRAY_JOB_ID:-} ]]; then
  fail "a job array is for seqjax sweep, which also takes --seeds"
elif [[ $named == no ]]; then
  command+=("--workdir=runs/$1-$SLURM_JOB_ID")
fi

if [[ $nodes -gt 1 ]]; then
  hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
  command+=("--coordinator=${hosts%%$'\n'*}:${SEQJAX_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" "--num_processes=$nodes")
  # shellcheck disable=SC2016 # Each task expands its own number.
  command=(bash -c 'exec "$@" "--process_id=$SLURM_PROCID"' seqjax "${command[@]}")
fi

# srun passes SIGUSR1 on, and seqjax then saves and exits.
step='' signalled=no out_of_time=no
stop_step() {
  signalled=yes
  [[ -z $step ]] || kill -USR1 "$step" 2>/dev/null || true
}
trap 'out_of_time=yes; stop_step' USR1
trap stop_step TERM

# srun answers SIGTERM by killing its tasks, before they can save. Job control gives it a process group of its
# own, which a signal to this script's does not reach. Since Slurm 22.05 it may not inherit the number of CPUs.
set -m
srun --ntasks="$nodes" --ntasks-per-node=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "${command[@]}" </dev/null &
step=$!
set +m

[[ $signalled == no ]] || stop_step
# A signal ends the wait, and not the step.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

job=$SLURM_JOB_ID
# One job of an array has the number of the whole array.
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
# Slurm may not requeue a preempted job that ends by itself within its grace time.
is_preempted() {
  [[ $(scontrol show job "$job") =~ JobState=RUNNING.*[[:space:]]PreemptTime=[0-9] ]]
}
if [[ $status -ne 0 ]] && { [[ $out_of_time == yes ]] || is_preempted; }; then
  scontrol requeue "$job"
fi
exit "$status"
