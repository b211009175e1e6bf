# An ACL policy for someone who installs stowage, manages its volumes and runs jobs on them.

namespace "default" {
  capabilities = [
    # To install.
    "csi-register-plugin",
    # To manage volumes and snapshots.
    "csi-list-volume", "csi-read-volume", "csi-write-volume",
    # To run jobs that use volumes, and read their logs.
    "csi-mount-volume", "list-jobs", "read-job", "submit-job", "read-logs",
    # To run stowage's own commands in a plugin's task.
    "alloc-exec",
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

# To see the clients' names.
node {
  policy = "read"
}
