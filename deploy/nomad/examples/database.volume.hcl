# An xfs image that only user 1000 can open, on the client named "two".
type      = "csi"
plugin_id = "local.stowage.csi"
id        = "database"
name      = "database"

capacity_min = "512MiB"

parameters {
  uid  = "1000"
  gid  = "1000"
  mode = "0700"
}

mount_options {
  fs_type     = "xfs"
  mount_flags = ["noatime"]
}

topology_request {
  required {
    topology {
      segments = { "stowage.csi/node" = "two" }
    }
  }
}

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
