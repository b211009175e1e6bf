# A directory on whichever client stowage picks, which user 1000 can write to.
type      = "csi"
plugin_id = "local.stowage.csi"
id        = "hello"
name      = "hello"

parameters {
  uid = "1000"
  gid = "1000"
}

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
