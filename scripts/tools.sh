# shellcheck shell=bash
# Shared by the scripts that install tools. Their first argument is the folder to install into.

readonly tools=${1:?usage: $0 DIR}
readonly oldest_go=1.26
readonly kubernetes_version=1.34

fail() {
    echo "$0: $*" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

# A subshell, so that the trap fires as soon as apt is done.
apt_install() (
    # This policy keeps packages from starting their services. One that the administrator wrote stands.
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy ]]; then
        trap 'rm -f "$policy"' EXIT
        printf '#!/bin/sh\nexit 101\n' >"$policy"
        chmod +x "$policy"
    fi
    apt-get -o DPkg::Lock::Timeout=300 update -qq
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -qq --no-install-recommends "$@"
)

conda_install() {
    micromamba create --quiet --yes --prefix "$tools/$1" --override-channels --channel conda-forge "$1$2"
}

# usage: ensure_packages PACKAGE...
ensure_packages() {
    if ! have dpkg-query; then
        echo "$0: this is not Debian; the tests need your system's equivalents of: $*" >&2
        return
    fi
    local package missing=()
    for package; do
        [[ $(dpkg-query --show --showformat '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]} == 0)) || apt_install "${missing[@]}"
}

rust_is() {
    hash -r
    [[ $(rustc --version) == "rustc $1 "* ]] && cargo clippy --version && cargo fmt --version
} &>/dev/null

ensure_rust() {
    local version
    version=$(sed -n 's/^channel = "\(.*\)"/\1/p' rust-toolchain.toml)
    if rust_is "$version"; then
        return
    elif have micromamba; then
        conda_install rust "=$version"
    elif have rustup; then
        rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
    fi
    rust_is "$version" || fail "Rust $version with clippy and rustfmt is missing; install rustup or micromamba, then retry"
}

go_is_new_enough() {
    hash -r
    have go && printf '%s\n' "go$oldest_go" "$(go env GOVERSION)" | sort --version-sort --check=quiet
}

ensure_go() {
    PATH=$tools/go-nocgo/bin:$PATH
    if go_is_new_enough; then
        return
    elif have micromamba; then
        conda_install go-nocgo ">=$oldest_go"
    elif have apt-get; then
        apt_install golang-go ca-certificates
    fi
    go_is_new_enough || fail "csi-sanity needs Go $oldest_go or later; install it or micromamba, then retry"
}

# usage: ensure_conda_program PROGRAM PACKAGE VERSION
ensure_conda_program() {
    have "$1" && return
    if [[ ! -x $tools/$2/bin/$1 ]]; then
        have micromamba || fail "$1 is missing; put it on PATH, or install micromamba, then retry"
        conda_install "$2" "$3"
    fi
    ln --symbolic --force --relative "$tools/$2/bin/$1" "$tools/bin/"
}

ensure_snapshot_tools() {
    have snapshot-controller && return
    ensure_go
    scripts/install-snapshot-tools "$tools"
}

ensure_control_plane() {
    ensure_conda_program etcd etcd '>=3.4'
    ensure_conda_program helm kubernetes-helm '=4'
    ensure_conda_program kubectl kubernetes-client "=$kubernetes_version"
    ensure_conda_program kube-apiserver kubernetes-server "=$kubernetes_version"
    ensure_conda_program kube-controller-manager kubernetes-server "=$kubernetes_version"
    ensure_conda_program kube-scheduler kubernetes-server "=$kubernetes_version"
}

# For scripts/image. Installing it would start servers.
ensure_ganesha() {
    [[ ! -d $tools/ganesha ]] && have dpkg-query || return 0
    rm -rf "$tools/ganesha.partial"
    scripts/unpack-debian "$(dpkg --print-architecture)" "$tools/ganesha.partial" nfs-ganesha-vfs
    mv "$tools/ganesha.partial" "$tools/ganesha"
}
