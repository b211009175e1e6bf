# shellcheck shell=bash
# Shared by the scripts that run csi-sanity against a real backend.
# STOWAGE names the binary; the default is target/debug/stowage.

repository=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
readonly stowage=${STOWAGE:-$repository/target/debug/stowage}
PATH=$PATH:$repository/target/tools/bin

fail() {
    echo "$0: $*" >&2
    exit 1
}

finish() {
    local status=$?
    kill "$driver" 2>/dev/null || true
    wait "$driver" || true
    if ((status != 0)); then
        tail -n 20 "$work/driver.log" >&2
        echo "The log is $work/driver.log. $advice_on_leftovers" >&2
    else
        # Nothing is removed recursively, in case a volume is still mounted here.
        rm -f "$work/driver.log" "$work"/csi.sock* "$work"/opened/*
        [[ ! -d $work/opened ]] || rmdir "$work/opened"
        rmdir "$work"
    fi
}

# usage: run_sanity BACKEND mount|block ADVICE_ON_LEFTOVERS [FLAG FOR csi-sanity]...
run_sanity() {
    [[ $2 == mount || $2 == block ]] || fail "the access type is mount or block, not $2"
    ((EUID == 0)) || fail 'it mounts volumes; run it as root'
    [[ -x $stowage ]] || fail "$stowage is missing; run: cargo build"
    command -v csi-sanity >/dev/null || fail "csi-sanity is missing; run: scripts/install-test-tools $repository/target/tools"

    work=$(mktemp -d)
    advice_on_leftovers=$3
    "$stowage" serve --backend "$1" --log-level info --endpoint "$work/csi.sock" 2>"$work/driver.log" &
    driver=$!
    trap finish EXIT
    until grep -q 'serving.*endpoint' "$work/driver.log"; do
        kill -0 "$driver" 2>/dev/null || fail 'stowage did not start'
        sleep 0.1
    done
    csi-sanity --ginkgo.no-color --ginkgo.seed=1 --csi.endpoint="unix://$work/csi.sock" \
        --csi.mountdir="$work/target" --csi.stagingdir="$work/staging" --csi.testvolumeaccesstype="$2" "${@:4}"
}
