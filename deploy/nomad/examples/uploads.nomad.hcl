# Two allocations, on different clients, that each write a file to the volume "uploads".

job "uploads" {
  group "uploads" {
    count = 2

    constraint {
      distinct_hosts = true
    }

    volume "data" {
      type            = "csi"
      source          = "uploads"
      access_mode     = "multi-node-multi-writer"
      attachment_mode = "file-system"
    }

    task "uploads" {
      driver = "docker"
      user   = "1000:1000"

      config {
        image = "busybox:1.37"
        args  = ["sh", "-c", "date >/data/from-${node.unique.name}; trap exit TERM; sleep 365d & wait"]
      }

      volume_mount {
        volume      = "data"
        destination = "/data"
      }

      resources {
        cpu    = 20
        memory = 16
      }
    }
  }
}
