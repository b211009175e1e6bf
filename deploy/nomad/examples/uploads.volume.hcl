# A directory in the shared pool, which tasks on any client can write to at once.
type      = "csi"
plugin_id = "shared.stowage.csi"
id        = "uploads"
name      = "uploads"

parameters {
  uid = "1000"
  gid = "1000"
}

# Without this block, even an empty one, Nomad does not expand a volume that is in use.
mount_options {}

capability {
  access_mode     = "multi-node-multi-writer"
  attachment_mode = "file-system"
}
