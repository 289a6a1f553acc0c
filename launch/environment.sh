# shellcheck shell=bash
# Sourced by the other scripts. Keeps an editable install in .venv, and puts it on the PATH.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

create_environment() {
  local candidate
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.14 python3.13 python3.12 python3.11; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$candidate" -m venv "$root/.venv"
      return
    fi
  done
  echo "error: seqjax needs Python 3.11 or later. Install it, or name it in \$PYTHON" >&2
  return 1
}

# For a TPU VM. Ubuntu 22.04 has Python 3.10, and its python3.11 package is a release candidate.
create_environment_with_uv() {
  [[ ! -x $root/.venv/bin/pip && -z ${PYTHON:-} ]] || return 0
  python3 -m pip install --quiet --disable-pip-version-check --upgrade --target="$root/.uv" uv >&2
  "$root/.uv/bin/uv" venv --quiet --seed --clear --python=3.12 "$root/.venv" >&2
}

# Without a compiler, installing again would not help.
kernel_is_missing() {
  ! compgen -G "$root/seqjax/kernels/fused/_native*" >/dev/null && command -v "${CXX:-c++}" >/dev/null
}

# Usage: install_seqjax [EXTRAS]. Installs again if the dependencies or the kernel's sources have changed.
install_seqjax() {
  local extras=${1:-} stamp fingerprint packages project
  [[ -x $root/.venv/bin/pip ]] || create_environment
  stamp=$root/.venv/installed
  fingerprint=$(cd "$root" && { pwd; cat setup.cfg setup.py pyproject.toml seqjax/kernels/fused/csrc/*; } | cksum)
  if ! grep -qs "^$fingerprint .*$extras" "$stamp" || kernel_is_missing; then
    echo "Installing seqjax in $root/.venv" >&2
    project=(--editable "$root${extras:+[$extras]}")
    # If only extras are missing, the kernel need not be built again.
    if grep -qs "^$fingerprint " "$stamp" && ! kernel_is_missing &&
      compgen -G "$root/.venv/lib/python*/site-packages/seqjax-*.dist-info" >/dev/null; then
      project=("seqjax[$extras]")
    fi
    "$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check "${project[@]}" >&2
    # Without this, Python run beside a clone named seqjax imports that folder as an empty package.
    for packages in "$root"/.venv/lib/python*/site-packages; do
      echo "$root" >"$packages/seqjax-checkout.pth"
    done
    echo "$fingerprint $extras" >"$stamp"
  fi
  export PATH=$root/.venv/bin:$PATH
}
