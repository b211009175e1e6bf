# shellcheck shell=bash disable=SC2154 # hosts.sh sets the variables
# Makes a lab's hosts the satellites of tests/standins/linstor, each with the storage pool pool_k8s.

readonly linstor_state=$LAB/disk/linstor
readonly linstor_keys=$LAB/linstor-keys
# It holds a host's name while the stand-in runs there.
readonly linstor_host=$LAB/linstor-host

linstor_address() {
    if [[ -e $linstor_host ]]; then
        echo "$(host_address "$(<"$linstor_host")"):3370"
    else
        echo "$gateway:3370"
    fi
}

ask_linstor() {
    busybox wget -q -Y off -O - ${2:+--post-data "$2"} "http://$(linstor_address)/control/$1"
}

# launch_linstor STARTER...: STARTER is given a daemon's name and its command, which ends with $options.
launch_linstor() {
    local host
    for host in $(live_hosts); do
        options+=(--node "name=$host")
    done
    "$@" linstor python3 "${lab_sources%/*}/standins/linstor" --listen "$(linstor_address)" "${options[@]}"
    eventually ask_linstor state
}

# Prints the URL of the API.
start_linstor() {
    local options=(--state "$linstor_state" "$@")
    require python3
    stop_linstor
    launch_linstor start_daemon
    grep '^http' "$LAB/linstor.log" | tail --lines 1
}

# The volumes are loop devices of the kernel that runs the stand-in. Their paths mean other devices to the other hosts,
# so those must run no node plugin.
start_linstor_on() {
    # shellcheck disable=SC2034 # `eventually` reads it
    local options=(--state /var/lib/linstor) patience=$emulated_patience
    is_emulated "$1" || fail "$1 is not emulated; use \`linstor start\`"
    stop_linstor
    echo "$1" >"$linstor_host"
    launch_linstor start_host_daemon "$1"
    echo "http://$(linstor_address)"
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
    local host
    if [[ -e $linstor_host ]]; then
        host=$(<"$linstor_host")
        rm "$linstor_host"
        stop_host_daemon "$host" linstor
    fi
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
    start-on) start_linstor_on "${2:?name the node}" ;;
    stop) stop_linstor ;;
    ask) ask_linstor "${@:2}" ;;
    *) fail "usage: linstor start|start-guarded|start-on NODE|stop|ask CONTROL [JSON]" ;;
    esac
}
