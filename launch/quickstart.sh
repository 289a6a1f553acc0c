#!/usr/bin/env bash
# Trains a character-level LSTM on the prose of Python's manual and docstrings, then prints a sample of its writing.
# Further arguments go to train_lm: launch/quickstart.sh --train=my_book.txt
set -euo pipefail
source "$(dirname "$0")/environment.sh"
# In a subshell, which leaves the PATH alone: a command that is printed for later must work in the user's shell.
(install_seqjax)
seqjax=$root/.venv/bin/seqjax

workdir=runs/quickstart-$(date +%Y%m%d-%H%M%S)
previous=
for argument in "$@"; do
  case $argument in
    --help | -h) exec "$seqjax" train_lm --help ;;
    --workdir=*) workdir=${argument#*=} ;;
    *) [[ $previous != --workdir ]] || workdir=$argument ;;
  esac
  previous=$argument
done

"$seqjax" train_lm --flagfile="$root/launch/recipes/quickstart.cfg" --workdir="$workdir" "$@"
echo
"$seqjax" generate --workdir="$workdir" --prompt="The " --temperature=0.5
printf '\nIts curves are in %q\n' "$workdir/curves.png" >&2
printf 'Next, try: %q generate --workdir=%q --prompt="If the" --temperature=0.5\n' "$seqjax" "$workdir" >&2
