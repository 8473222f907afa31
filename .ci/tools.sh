# shellcheck shell=bash
# Sourced by the other scripts: finds the programs that they need, or installs them.

# Debian keeps squid here, off an ordinary user's path.
export PATH="$PATH:/usr/sbin"

# Each argument is `program:package`, or `/path/of/file:package`.
need() {
  local -a missing=() as_root=()
  local pair
  for pair in "$@"; do
    command -v "${pair%%:*}" >/dev/null || [[ $pair == /* && -e ${pair%%:*} ]] ||
      missing+=("${pair##*:}")
  done
  ((${#missing[@]})) || return 0

  ((EUID == 0)) || as_root=(sudo)
  if ! command -v apt-get >/dev/null || ! command -v "${as_root[0]:-true}" >/dev/null; then
    echo "Install these packages, and run this again: ${missing[*]}" >&2
    return 1
  fi
  echo "Installing ${missing[*]}" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# proxy-chain, one of the gateways in the tests, and its linters.
need_node_modules() {
  [[ -d tests/proxy-chain/node_modules ]] || npm ci --prefix tests/proxy-chain --no-audit --no-fund
}

# For a program that Debian does not have. It goes under target/.
need_from_conda_forge() {
  local -r program=$1 prefix="$PWD/target/tools/$1"
  export PATH="$PATH:$prefix/bin"
  command -v "$program" >/dev/null && return 0
  if ! command -v micromamba >/dev/null; then
    echo "Install $program, or micromamba, and run this again." >&2
    return 1
  fi
  micromamba create -q -y -p "$prefix" -c conda-forge "$program" >/dev/null
}
