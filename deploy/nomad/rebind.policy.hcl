# A second ACL policy for a plugin's job, for moves, `stowage adopt` and `--claim`. With it, a plugin can read all jobs,
# stop their allocations, and register or delete any volume. So attach it when you need it, and delete it afterwards.

namespace "*" {
  capabilities = [
    # To register a volume again.
    "csi-list-volume", "csi-read-volume", "csi-write-volume",
    # To see which jobs use it, and where they can run.
    "list-jobs", "read-job",
    # To stop them, and to have them placed again.
    "alloc-lifecycle", "evaluate-job",
  ]

  # To remember a registration while the volume has none.
  variables {
    path "nomad/jobs/stowage-moves/*" {
      capabilities = ["read", "write", "destroy"]
    }
  }
}

plugin {
  policy = "read"
}

# To make the old client ineligible for a moment, so that no replacement starts there.
node {
  policy = "write"
}
