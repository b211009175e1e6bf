# shellcheck shell=bash disable=SC2154 # hosts.sh sets the variables
# Makes a lab's hosts the servers of tests/standins/hcloud. The Nth host is server N, in fsn1.

readonly hcloud_address=$gateway:7000
readonly hcloud_state=$LAB/disk/hcloud
# The metadata service knows a server by its address, so containers must come from that.
readonly as_the_server=(POSTROUTING --table nat --destination "$gateway" --jump MASQUERADE)

# /dev is the machine's, and the links to a server's disks must not go there. So the host gets a copy.
show_disks() {
    on_host "$1" bash -eus "$hcloud_state/servers/$(host_number "$1")/dev/disk" <<'SETUP'
copy=$(mktemp --directory --tmpdir=/run)
mount --types tmpfs --options mode=755 lab-dev "$copy"
mount --make-private "$copy"
cp --archive --one-file-system /dev/. "$copy"
mkdir -p "$copy/disk"
mount --bind --make-private "$1" "$copy/disk"
mount --bind --make-private /dev/pts "$copy/pts"
mount --rbind "$copy" /dev
umount --recursive "$copy"
SETUP
}

ask_hcloud() {
    busybox wget -q -Y off -O - ${2:+--post-data "$2"} "http://$hcloud_address/control/$1"
}

start_hcloud() {
    local host servers=()
    require iptables python3
    stop_hcloud
    for host in $(live_hosts); do
        servers+=(--server "id=$(host_number "$host"),name=$host,address=$(host_address "$host")")
    done
    start_daemon hcloud python3 "$lab_sources/../standins/hcloud" --listen "$hcloud_address" \
        --state "$hcloud_state" "${servers[@]}"
    eventually ask_hcloud state
    for host in $(live_hosts); do
        show_disks "$host"
        on_host "$host" iptables --append "${as_the_server[@]}"
    done
    echo "http://$hcloud_address"
}

stop_hcloud() {
    local host
    [[ -e $LAB/hcloud.pid ]] || return 0
    for host in $(live_hosts); do
        if on_host "$host" findmnt --source lab-dev --mountpoint /dev >/dev/null; then
            on_host "$host" umount --lazy /dev
            on_host "$host" iptables --delete "${as_the_server[@]}"
        fi
    done
    stop_daemon hcloud
    rm -r "$hcloud_state"
}

command_hcloud() {
    case ${1:-} in
    start) start_hcloud ;;
    stop) stop_hcloud ;;
    ask) ask_hcloud "${@:2}" ;;
    *) fail "usage: hcloud start|stop|ask CONTROL [JSON]" ;;
    esac
}
