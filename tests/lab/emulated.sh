# shellcheck shell=bash disable=SC2154 # hosts.sh sets the variables
# Gives a lab's host a kernel of its own, for what the machine's may lack, such as an NFS client.
#
# tests/lab/guest runs in the host's namespaces, so it has no way out and ends with the host. It takes over the host's
# address and a copy of its /var, and sees $LAB. From then on `on_host` runs its commands in the guest.

readonly shell_port=514
# shellcheck disable=SC2034 # for the labs
readonly emulated_patience=300

# emulate HOST PROGRAM...: the guest has these programs, beside those of tests/lab/guest.
emulate() {
    local host=$1 folder=$LAB/hosts/$1 disk=$LAB/disk/hosts/$1/var.img name options=()
    mkfs.ext4 -q -E lazy_itable_init,lazy_journal_init -d "${disk%.img}" "$disk" 8G >/dev/null
    on_host "$host" bash -eus <<'SETUP'
ip address flush dev eth0
ip tuntap add guest mode tap
ip link add wire up type bridge
ip link set eth0 master wire
ip link set guest up master wire
SETUP
    for name in bash setsid "${@:2}"; do
        options+=(--program "$name")
    done
    for name in virtio_net 9p 9pnet_virtio; do
        options+=(--module "$name")
    done
    start_host_daemon "$host" emulator env GUEST_TIME_LIMIT=0 TMPDIR=/var/tmp \
        "$lab_sources/guest" "${options[@]}" --set GOGC=400 \
        --qemu "-m 3G -drive file=$disk,format=raw,if=virtio,cache=unsafe" \
        --qemu "-virtfs local,path=$LAB,mount_tag=lab,security_model=none,multidevs=remap" \
        --qemu '-netdev tap,id=wire,ifname=guest,script=no,downscript=no' \
        --qemu "-device virtio-net-pci,netdev=wire,romfile=,mac=$(printf 02:00:00:00:02:%02x "$(host_number "$host")")" \
        "$lab_sources/emulated-init" "$host" "$(host_address "$host")" "$gateway" "$LAB" "$shell_port"
    touch "$folder/emulated"
    eventually on_host "$host" true
}

# in_emulator HOST COMMAND...: the command has no input, and its errors come with its output.
in_emulator() {
    local address words=("${@:2}") reply status
    is_open "$LAB/hosts/$1" || fail "$1 is not up"
    address=$(host_address "$1")
    reply=$(busybox nc "$address" "$shell_port" <<<"(exec ${words[*]@Q}) </dev/null 2>&1; printf '\n%s' \$?") || return
    printf %s "${reply%$'\n'*}"
    status=${reply##*$'\n'}
    [[ $status =~ ^[0-9]+$ ]] || fail "$1 hung up"
    return "$status"
}
