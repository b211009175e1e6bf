# An ext4 image with 1 GiB reserved for it, on whichever client stowage picks. Any user can write to it.
type      = "csi"
plugin_id = "local.stowage.csi"
id        = "hello"
name      = "hello"

capacity_min = "1GiB"

# Without this block, even an empty one, Nomad does not expand a volume that is in use.
mount_options {}

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
