# Adds a line to a file in the volume "hello" at each start and prints the file, as a user other than root.

job "hello" {
  group "hello" {
    # The volume takes one writer, so a canary would wait for it until the deployment fails.
    update {
      canary = 0
    }

    volume "data" {
      type            = "csi"
      source          = "hello"
      access_mode     = "single-node-writer"
      attachment_mode = "file-system"
    }

    task "hello" {
      driver = "docker"
      user   = "1000:1000"

      config {
        image = "busybox:1.37"
        args = ["sh", "-ec", <<-EOT
          echo hello from ${node.unique.name} >>/data/greetings
          cat /data/greetings
          trap exit TERM
          sleep 365d & wait
        EOT
        ]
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
