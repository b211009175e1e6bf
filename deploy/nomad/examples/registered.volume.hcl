# A volume that stowage has and Nomad does not know of.
type      = "csi"
plugin_id = "local.stowage.csi"
id        = "database"
name      = "database"

external_id = "EXTERNAL_ID"

# The client after the @ in the external id. Without this, Nomad would send tasks anywhere.
topology_request {
  required {
    topology {
      segments = { "stowage.csi/node" = "two" }
    }
  }
}

# Without this block, even an empty one, Nomad does not expand a volume that is in use.
mount_options {}

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
