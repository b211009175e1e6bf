# A copy of a volume, on that volume's client.
type      = "csi"
plugin_id = "local.stowage.csi"
id        = "clone"
name      = "clone"

clone_id = "EXTERNAL_ID"

# Without this block, even an empty one, Nomad does not expand a volume that is in use.
mount_options {}

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
