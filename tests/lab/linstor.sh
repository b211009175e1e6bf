# shellcheck shell=bash disable=SC2154 # hosts.sh sets the variables
# Makes a lab's hosts the satellites of tests/standins/linstor, each with the storage pool pool_k8s.

readonly linstor_address=$gateway:3370
readonly linstor_state=$LAB/disk/linstor
readonly linstor_keys=$LAB/linstor-keys

ask_linstor() {
    busybox wget -q -Y off -O - ${2:+--post-data "$2"} "http://$linstor_address/control/$1"
}

# Prints the URL of the API.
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
    grep '^http' "$LAB/linstor.log" | tail --lines 1
}

make_linstor_credentials() (
    local new_key=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc)
    local signed=(-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE)
    mkdir -p "$linstor_keys"
    cd "$linstor_keys" || exit
    "${new_key[@]}" -subj /CN=linstor-authority -keyout ca.key -out ca.crt
    "${new_key[@]}" -subj /CN=stowage -keyout tls.key -out tls.crt "${signed[@]}"
    "${new_key[@]}" -subj /CN=linstor -keyout - -out - "${signed[@]}" -addext "subjectAltName=IP:$gateway" >server.pem
    openssl rand -hex 16 >token
)

# The API then asks for TLS, a client certificate and a token. A client's files are in $LAB/linstor-keys.
start_guarded_linstor() {
    make_linstor_credentials 2>>"$LAB/openssl.log"
    start_linstor --tls "$linstor_keys/server.pem" --client-ca "$linstor_keys/ca.crt" --bearer "$(<"$linstor_keys/token")"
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
    start) start_linstor ;;
    start-guarded) start_guarded_linstor ;;
    stop) stop_linstor ;;
    ask) ask_linstor "${@:2}" ;;
    *) fail "usage: linstor start|start-guarded|stop|ask CONTROL [JSON]" ;;
    esac
}
