# An ext4 image with 1 GiB reserved for it, on whichever client stowage picks. Any user can write to it.
type      = "csi"
plugin_id = "local.stowage.csi"
id        = "hello"
name      = "hello"

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
