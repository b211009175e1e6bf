# shellcheck shell=bash
# Several hosts on one machine, made of namespaces: the part that every lab shares.
#
# A kubelet or a container runtime reconfigures the machine that it runs on. Here it cannot:
#   - /sys, with the cgroups, is read-only, and so is every sysctl but those of the lab's own networks.
#   - The network is a bridge with no link to the machine's.
#   - The hosts keep their files on one disk image, which is thrown away.
#   - All processes descend from one, in a PID namespace, and end with it.
#
# A lab sources this file, defines `start_cluster`, `import_image HOST` (the archive is on standard input) and a
# function `command_NAME` for each command of its own, then calls `lab_main "$@"`. All of those run inside the lab.

lab_script=$(realpath "$0")
lab_sources=$(dirname "$lab_script")
LAB=$(realpath --canonicalize-missing "${LAB:-$lab_sources/../../target/lab/$(basename "$0")}")
export LAB

readonly gateway=10.213.0.1
readonly test_image=lab.test/workload:1
# In seconds. What waits for an emulated host raises it.
patience=90

# shellcheck source=tests/lab/loops.sh
source "$lab_sources/loops.sh"

fail() {
    echo "$0: $*" >&2
    exit 1
}

require() {
    local program
    for program; do
        command -v "$program" >/dev/null || fail "$program is not on PATH; scripts/install-cluster-tools installs it"
    done
}

eventually() {
    local give_up=$((SECONDS + patience)) output
    until output=$("$@" 2>&1); do
        ((SECONDS < give_up)) || fail "\`$*\` still fails after $patience s (logs are in $LAB): $output"
        sleep 0.2
    done
}

# --- Namespaces. A set of them is known by a folder, which holds the id of its first process.

confine() {
    local point
    mount --bind /proc/sys /proc/sys
    mount --bind /proc/sys/net /proc/sys/net
    mount --options remount,bind,ro /proc/sys
    findmnt --submounts --list --noheadings --output TARGET /sys | while read -r point; do
        mount --options remount,bind,ro "$point"
    done
    ip link set lo up
}

# open_namespaces FOLDER: nothing can enter them before they are confined.
open_namespaces() {
    local init
    # shellcheck disable=SC2016 # $0 is the new shell's
    init="$(declare -f confine)"'; confine; touch "$0/confined"; while :; do sleep infinity & wait; done'
    setsid unshare --mount --net --pid --uts --ipc --mount-proc --kill-child \
        bash -euo pipefail -c "$init" "$1" </dev/null &>"$1/init.log" &
    eventually test -e "$1/confined"
    pgrep --parent $! >"$1/init.pid"
}

# Process ids are reused, so the process must also carry the folder's name.
is_open() {
    [[ -s $1/init.pid ]] && grep --quiet --no-messages --null-data --line-regexp --fixed-strings "$1" \
        "/proc/$(<"$1/init.pid")/cmdline"
}

enter() {
    is_open "$1" || fail "$(basename "$1") is not up"
    nsenter --target "$(<"$1/init.pid")" --mount --net --pid --uts --ipc -- "${@:2}"
}

has_ended() {
    [[ $(ps --pid "$1" --format state=) != [^Z] ]]
}

close_namespaces() {
    if is_open "$1"; then
        kill -KILL "$(<"$1/init.pid")"
        eventually has_ended "$(<"$1/init.pid")"
    fi
    rm -f "$1/confined" "$1"/*.pid
}

# --- Hosts. The Nth host has the address 10.213.0.(10 + N), its own /var, /opt and /run, and the /srv that all share.

# See emulated.sh.
is_emulated() {
    [[ -e $LAB/hosts/$1/emulated ]]
}

on_host() {
    if is_emulated "$1"; then
        in_emulator "$@"
    else
        enter "$LAB/hosts/$1" "${@:2}"
    fi
}

host_number() {
    cat "$LAB/hosts/$1/number"
}

host_address() {
    echo "${gateway%.*}.$((10 + $(host_number "$1")))"
}

live_hosts() {
    local folder
    for folder in "$LAB"/hosts/*; do
        if is_open "$folder"; then
            basename "$folder"
        fi
    done
}

add_host() {
    local host=$1 folder=$LAB/hosts/$1 files=$LAB/disk/hosts/$1
    [[ $host =~ ^[a-z][a-z0-9-]*$ ]] || fail "a host's name has lower-case letters, digits and dashes: $host"
    mkdir "$folder" || fail "this lab has had a host named $host; choose another name"
    find "$LAB/hosts" -mindepth 1 -maxdepth 1 | wc --lines >"$folder/number"
    mkdir -p "$files"/{opt,var/{lib,log,tmp}}
    ln --symbolic /run "$files/var/run"
    power_on "$host"
}

power_on() {
    local host=$1 folder=$LAB/hosts/$1 files=$LAB/disk/hosts/$1 number
    open_namespaces "$folder"
    number=$(host_number "$host")
    # The same hardware address at each boot, since the other hosts remember it.
    ip link add "host$number" up master lab type veth \
        peer name eth0 address "$(printf 02:00:00:00:00:%02x "$number")" netns "$(<"$folder/init.pid")"
    on_host "$host" bash -eus "$host" "$(host_address "$host")" "$gateway" "$files" "$LAB/disk/srv" <<'SETUP'
hostname "$1"
ip address add "$2/24" dev eth0
ip link set eth0 up
ip route add default via "$3"
echo 1 >/proc/sys/net/ipv4/ip_forward
mount --types tmpfs run /run
mount --bind "$4/var" /var
mount --bind "$4/opt" /opt
mount --bind "$5" /srv
mount --make-rshared /
SETUP
}

# Its processes and mounts go at once. Unlike after a real power cut, all that it wrote is kept.
power_off() {
    ip link delete "host$(host_number "$1")"
    close_namespaces "$LAB/hosts/$1"
}

# Hosts cannot see a program that is installed under /opt or /var, so they are shown it in $LAB/bin.
lend_to_hosts() {
    local program source
    for program; do
        source=$(command -v "$program")
        touch "$LAB/bin/$program"
        mount --bind --read-only "$source" "$LAB/bin/$program"
    done
}

# There is no registry, so a host that starts late is given all that has been loaded, oldest first.
import_all_images() {
    local archive
    for archive in "$LAB"/disk/images/*.tar; do
        import_image "$1" <"$archive"
    done
}

# --- Daemons. Each has NAME.log and NAME.pid in the folder of its host, or of the lab.

# shellcheck disable=SC2016 # for the daemon's shell to expand
readonly launcher='echo $$ >"$0.pid"; exec "$@" </dev/null >>"$0.log" 2>&1'

start_daemon() {
    setsid --fork sh -c "$launcher" "$LAB/$1" "${@:2}"
}

stop_daemon() {
    local pid
    pid=$(<"$LAB/$1.pid")
    rm "$LAB/$1.pid"
    kill "$pid"
    eventually has_ended "$pid"
}

# start_host_daemon HOST NAME COMMAND...
start_host_daemon() {
    on_host "$1" setsid --fork sh -c "$launcher" "$LAB/hosts/$1/$2" "${@:3}"
}

stop_host_daemon() {
    local record=$LAB/hosts/$1/$2.pid pid
    [[ -e $record ]] || return 0
    pid=$(<"$record")
    rm "$record"
    if on_host "$1" test -e "/proc/$pid"; then
        on_host "$1" kill "$pid"
        eventually on_host "$1" test ! -e "/proc/$pid"
    fi
}

# --- Commands

prepare_lab() {
    mount --options loop,noinit_itable "$LAB/disk.img" "$LAB/disk"
    mkdir "$LAB"/disk/{images,srv}
    ip link add lab up address 02:00:00:00:01:00 type bridge
    ip address add "$gateway/24" dev lab
    echo 1 >/proc/sys/net/ipv4/ip_forward
    ln --symbolic "$(command -v runc)" "$LAB/bin/runc.real"
    cp "$lab_sources/runc" "$LAB/bin/"
    "$lab_sources/workload-image" "$test_image" "$LAB/disk/images/0.tar"
}

inside() {
    enter "$LAB" env --chdir="$PWD" PATH="$LAB/bin:$PATH" "$lab_script" --inside "$@"
}

lab_up() {
    require busybox ip jq losetup mkfs.ext4 nsenter pgrep runc sqlite3 unshare
    [[ ! $LAB =~ ^/(opt|run|srv|var)/ ]] || fail "hosts cannot see $LAB; set LAB to a folder under /tmp or /home"
    ! is_open "$LAB" || fail "the lab is up already; \`$0 down\` ends it"
    if [[ -e $LAB/made-by-lab ]]; then
        lab_down
        rm -r --one-file-system "$LAB"
    fi
    mkdir -p "$LAB"
    [[ -z $(ls --almost-all "$LAB") ]] || fail "$LAB holds other files; set LAB to an empty folder"
    touch "$LAB/made-by-lab"
    mkdir "$LAB"/{bin,disk,hosts}

    trap lab_down EXIT
    truncate --size 32G "$LAB/disk.img"
    mkfs.ext4 -q -E lazy_itable_init,lazy_journal_init "$LAB/disk.img"
    open_namespaces "$LAB"
    inside prepare_lab
    inside start_cluster
    trap - EXIT
}

# The logs stay until the next `up`.
lab_down() {
    [[ -e $LAB/made-by-lab ]] || return 0
    close_namespaces "$LAB"
    if [[ -e $LAB/disk.img ]]; then
        eventually release_disk "$LAB/disk.img"
        rm "$LAB/disk.img"
    fi
}

command_load() {
    local host
    cp "${1:?name an image archive}" "$LAB/disk/images/$(date +%s%N).tar"
    for host in $(live_hosts); do
        is_emulated "$host" || import_image "$host" <"$1"
    done
}

command_pack() {
    "$lab_sources/workload-image" "${1:?name the image}" "$LAB/disk/packed.tar" "${@:2}"
    command_load "$LAB/disk/packed.tar"
}

command_run() {
    exec "$@"
}

command_on() {
    on_host "$@"
}

command_loops() {
    loops_on_disk "$LAB/disk.img"
}

lab_main() {
    ((EUID == 0)) || fail "the lab makes namespaces and mounts, so it needs root"
    case ${1:-} in
    up) lab_up ;;
    down) lab_down ;;
    --inside) "${@:2}" ;;
    *)
        if ! declare -F "command_${1:-}" >/dev/null; then
            sed --quiet '2,/^[^#]/s/^# \?//p' "$lab_script" >&2
            exit 2
        fi
        inside "command_$1" "${@:2}"
        ;;
    esac
}
