# shellcheck shell=bash disable=SC2154 # hosts.sh sets the variables
# Makes a lab's hosts the satellites of tests/standins/linstor, each with the storage pool pool_k8s.

readonly linstor_address=$gateway:3370
readonly linstor_state=$LAB/disk/linstor

ask_linstor() {
    busybox wget -q -Y off -O - ${2:+--post-data "$2"} "http://$linstor_address/control/$1"
}

start_linstor() {
    local host satellites=()
    require python3
    stop_linstor
    for host in $(live_hosts); do
        satellites+=(--node "name=$host")
    done
    start_daemon linstor python3 "$lab_sources/../standins/linstor" --listen "$linstor_address" \
        --state "$linstor_state" "${satellites[@]}" "$@"
    eventually ask_linstor state
    echo "http://$linstor_address"
}

stop_linstor() {
    [[ -e $LAB/linstor.pid ]] || return 0
    stop_daemon linstor
    rm -r "$linstor_state"
}

# tell_linstor HOST down|up: a host's satellite and DRBD share its fate.
tell_linstor() {
    [[ ! -e $LAB/linstor.pid ]] || ask_linstor "nodes/$1/$2" '{}' >/dev/null
}

command_linstor() {
    case ${1:-} in
    start) start_linstor "${@:2}" ;;
    stop) stop_linstor ;;
    ask) ask_linstor "${@:2}" ;;
    *) fail "usage: linstor start [ARGUMENT...]|stop|ask CONTROL [JSON]" ;;
    esac
}
