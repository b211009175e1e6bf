# shellcheck shell=bash
# Finds and frees a lab's loop devices. They belong to the whole machine and outlive the namespaces that made them.
#
# A backing file's path means nothing outside the container that opened it. So a device counts as the lab's only if
# the kernel's device and inode numbers lead from it to the lab's disk.

# The devices whose backing file is DEVICE itself, or lies in the filesystem on DEVICE.
loops_directly_on() {
    local filesystem node
    filesystem=$(stat --format '%Hr:%Lr' "$1")
    node=$(stat --format '%Hd:%Ld %i' "$1")
    losetup --list --noheadings --output NAME,BACK-MAJ:MIN,BACK-INO |
        awk -v filesystem="$filesystem" -v node="$node" '$2 == filesystem || $2 " " $3 == node { print $1 }'
}

loops_of_file() {
    losetup --noheadings --output NAME --associated "$1"
}

# The device-mapper devices that lie on DEVICE, as dm-N.
mappings_on() {
    find "/sys/block/${1##*/}/holders" -name 'dm-*' -printf '%f\n'
}

# visit_loops ACTION LIST...: runs ACTION on each device that the command LIST prints, after those stacked on it.
visit_loops() {
    local action=$1 device mapping
    shift
    for device in $("$@"); do
        # A device may be freed and given to a stranger at any time, except while it is open. So open it and ask again.
        # shellcheck disable=SC2094 # nothing is written
        {
            if grep --quiet --line-regexp "$device" <<<"$("$@")"; then
                visit_loops "$action" loops_directly_on "$device"
                for mapping in $(mappings_on "$device"); do
                    visit_loops "$action" loops_directly_on "/dev/$mapping"
                done
                "$action" "$device"
            fi
        } 3<"$device" || true
    done
}

describe_loop() {
    echo "$1 $(<"/sys/block/${1##*/}/loop/backing_file")"
}

# A raw volume's mapping lasts until it is removed, and holds its loop device.
detach_loop() {
    local mapping
    for mapping in $(mappings_on "$1"); do
        dmsetup remove --deferred --noudevsync "$(<"/sys/block/$mapping/dm/name")"
    done
    losetup --detach "$1"
}

# Prints each device that was made inside the lab, with its backing file.
loops_on_disk() {
    visit_loops describe_loop loops_directly_on "$(loops_of_file "$1")"
}

# Fails while a device is left. The disk's own is the last to go, since all others hold it.
release_disk() {
    visit_loops detach_loop loops_of_file "$1"
    ! loops_of_file "$1" | grep .
}
