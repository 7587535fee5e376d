# shellcheck shell=bash
# Installs what a check or a benchmark needs, once. Source it from the repository root.

TOOLS=${SPOUTLINE_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/spoutline}
VENV=$TOOLS/venv
mkdir -p "$TOOLS"

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

need_apt() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends -o DPkg::Lock::Timeout=300 "$@" >/dev/null
}

need_pip() {
    [ -x "$VENV/bin/pip" ] || python3 -m venv "$VENV"
    "$VENV/bin/pip" install -q --disable-pip-version-check "$@"
}

# Takes one program out of a Debian package, whose server must not be installed and started.
need_program() {
    PATH=$PATH:$TOOLS/$2/usr/bin
    command -v "$1" >/dev/null && return
    apt-cache show "$2" >/dev/null 2>&1 || as_root apt-get update -qq
    (cd "$TOOLS" && apt-get download -qq "$2" && dpkg -x "$2"_*.deb "$2" && rm "$2"_*.deb)
}

# Installs packages into $TOOLS/$1.
need_npm() {
    command -v npm >/dev/null || need_apt nodejs npm
    npm install --silent --no-fund --no-audit --prefix "$TOOLS/$1" "${@:2}"
}

# Makes the environment $TOOLS/$1 from conda-forge, unless it is there.
need_conda() {
    [ -d "$TOOLS/$1/bin" ] && return
    command -v micromamba >/dev/null || { echo "install micromamba, which provides ${*:2}" >&2; exit 1; }
    micromamba create --quiet --yes --prefix "$TOOLS/$1" --channel conda-forge "${@:2}"
}
