# An ACL policy for someone who installs stowage, manages its volumes and runs jobs on them.

namespace "default" {
  capabilities = [
    # To install.
    "csi-register-plugin",
    # To manage volumes and snapshots.
    "csi-list-volume", "csi-read-volume", "csi-write-volume",
    # To run jobs that use volumes, and look inside them.
    "csi-mount-volume", "list-jobs", "read-job", "submit-job", "read-logs", "alloc-exec",
  ]

  variables {
    path "nomad/jobs/stowage-*" {
      capabilities = ["read", "write"]
    }
  }
}

plugin {
  policy = "read"
}

# `nomad alloc status` and `nomad alloc exec` look the client up.
node {
  policy = "read"
}
