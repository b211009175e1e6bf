# A new volume from a snapshot, on the snapshot's client.
type      = "csi"
plugin_id = "local.stowage.csi"
id        = "restored"
name      = "restored"

snapshot_id = "SNAPSHOT_ID"

# Without this block, even an empty one, Nomad does not expand a volume that is in use.
mount_options {}

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
