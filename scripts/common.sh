# shellcheck shell=bash disable=SC2034 # the variables are for the scripts that source this
# Shared by the scripts that build, check and publish a release.

project=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$project/Cargo.toml")
readonly project version architectures=(arm64 amd64)

fail() {
    echo "scripts/${0##*/}: $*" >&2
    exit 1
}

# usage: need PROGRAM DEBIAN_PACKAGES
need() {
    command -v "$1" >/dev/null || fail "$1 is missing; run: apt-get install $2"
}

# Sets a variable for each `--name value` or `--name=value` that the caller's $usage lists.
read_options() {
    while (($#)); do
        # shellcheck disable=SC2154 # the caller sets it
        if [[ $1 == -h || $1 == --help ]]; then
            echo "$usage" && exit
        elif [[ $1 == --*=* ]]; then
            set -- "${1%%=*}" "${1#*=}" "${@:2}"
        elif [[ $1 =~ ^--[a-z]+$ && $usage == *"[$1 "* ]]; then
            [[ -n ${2:-} ]] || fail "$1 needs a value"$'\n'"$usage"
            printf -v "${1#--}" %s "$2"
            shift 2
        else
            fail "unknown argument $1"$'\n'"$usage"
        fi
    done
}

# Sets $architecture to the name that Debian and images use, and $cpu to that of Rust, GCC and QEMU.
choose_architecture() {
    case ${1,,} in
    amd64 | x86_64) architecture=amd64 cpu=x86_64 ;;
    arm64 | aarch64) architecture=arm64 cpu=aarch64 ;;
    *) fail "the architecture is amd64 or arm64, not $1" ;;
    esac
}

is_foreign() {
    [[ $cpu != "$(uname -m)" ]]
}

# The same input gives the same bytes.
pack() {
    tar --create --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner "$@"
}
