# A copy of a volume, on that volume's client.
type      = "csi"
plugin_id = "local.stowage.csi"
id        = "clone"
name      = "clone"

clone_id = "EXTERNAL_ID"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
