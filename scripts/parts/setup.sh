# Sourced by the four scripts. `prepare [extra ...]` makes .venv ready and sets $python.

root=$(cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.." && pwd)
venv=$root/.venv
python=$venv/bin/python
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}

fail() {
  echo "$*" >&2
  exit 1
}

is_supported() {
  "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 13))' 2>/dev/null
}

find_python() {
  local candidate
  # pyenv builds Python without profile-guided optimisation, so its graphs take longer to trace.
  while read -r candidate; do
    [[ $candidate != "${PYENV_ROOT:-$HOME/.pyenv}"/* ]] || continue
    if is_supported "$candidate" && "$candidate" -c 'import ensurepip' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done < <(type -ap python3.11 python3.12 python3)
  for candidate in python3.11 python3.12 python3 \
    "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[12]*/bin/python; do
    if is_supported "$candidate"; then
      echo "$candidate"
      return
    fi
  done
  return 1
}

# Through a symbolic link, uv's Pythons make an environment that cannot find its library.
make_venv() {
  "$(readlink -f "$(type -P "$1")")" -m venv --clear "$venv"
}

# Has uv download a Python, and prints its path. If need be, the Python named installs uv first.
fetch_python() {
  local uv=uv
  if ! command -v uv >/dev/null; then
    make_venv "$1" && "$python" -m pip install --quiet uv >&2 || return
    uv=$venv/bin/uv
  fi
  "$uv" python install 3.11 >&2 && "$uv" python find --system 3.11
}

can_render() {
  [[ $(uname) != Linux || -n ${MUJOCO_GL:-} ]] && return
  local libraries
  libraries=$(PATH=$PATH:/sbin:/usr/sbin ldconfig -p)
  [[ $libraries == *libOSMesa.so* ]] ||
    [[ $libraries == *libEGL.so.1* && $libraries =~ libEGL_(mesa|nvidia) ]]
}

has_nvidia_card() {
  compgen -G '/dev/nvidia[0-9]*' >/dev/null || nvidia-smi -L >/dev/null 2>&1
}

# Installs the OpenGL libraries and the packages that are named, or prints the command that does.
install_system_packages() {
  local command
  if command -v apt-get >/dev/null; then
    command="apt-get update && apt-get install -y libegl1 libgl1 libgl1-mesa-dri libosmesa6${*:+ $*}"
  elif command -v dnf >/dev/null; then
    command="dnf install -y mesa-libEGL mesa-libGL mesa-dri-drivers"
  else
    fail "Install Mesa's EGL or OSMesa library with your package manager, then try again."
  fi
  [[ $(id -u) == 0 ]] || fail "This needs root, once: sudo sh -c '$command'"
  DEBIAN_FRONTEND=noninteractive sh -c "$command" >&2
}

install() {
  local base=$python packages=() extra missing=() wanted
  [[ $(uname -sm) != "Darwin x86_64" ]] ||
    fail "On macOS, TensorFlow needs Apple silicon, but this is an Intel Mac or a shell under Rosetta."
  if ! is_supported "$python"; then
    base=$(find_python) || base=python3
    if ! "$base" -c 'import ensurepip' 2>/dev/null; then  # Debian ships venv apart from Python.
      [[ $base == python3.* ]] && packages+=("$base-venv") || packages+=(python3-venv)
    fi
  fi
  # Without root, OpenGL can wait: a run that renders will name the command that installs it.
  if [[ -n ${packages[*]:-} ]] || { [[ $(id -u) == 0 ]] && ! can_render; }; then
    install_system_packages ${packages[@]+"${packages[@]}"}
  fi
  is_supported "$base" || base=$(fetch_python "$base") ||
    fail "Found no Python 3.11 or 3.12, and could not download one. Install either, then try again."
  [[ $base == "$python" ]] || make_venv "$base"

  # Each extra's stamp holds the checksum of the requirements that it was installed from.
  wanted=$(cat "$root/setup.py" "$root/scripts/requirements.lock" | cksum)
  for extra in base "$@"; do
    [[ $(cat "$venv/installed-$extra" 2>/dev/null) == "$wanted" ]] || missing+=("$extra")
  done
  [[ -n ${missing[*]:-} ]] || return 0
  echo "Installing into $venv; the first time takes a few minutes." >&2
  [[ -x $venv/bin/pip ]] || "$python" -m ensurepip --default-pip >&2
  (cd "$root" && IFS=, &&
    "$python" -m pip install --quiet -c scripts/requirements.lock -e ".${*:+[$*]}" >&2)
  for extra in "${missing[@]}"; do
    echo "$wanted" >"$venv/installed-$extra"
  done
}

prepare() {
  (
    # Runs that start together install one after the other.
    if command -v flock >/dev/null; then flock 9 || true; fi
    install "$@"
  ) 9<"$root/setup.py"
}

prepare_for_training() {
  if has_nvidia_card; then prepare gpu "$@"; else prepare "$@"; fi
}

# Programs that we are measured against, in an environment of their own: `sac` or `sheeprl`.
prepare_peers() {
  local peers=$venv/$1 wanted=$root/scripts/parts/requirements.$1
  cmp -s "$wanted" "$peers/installed" && return
  echo "Installing the peers into $peers; the first time takes a few minutes." >&2
  "$python" -m venv "$peers"
  PYTHONPATH="" "$peers/bin/python" -m pip install --quiet -r "$wanted" >&2
  cp "$wanted" "$peers/installed"
}
