# Stowage's Hetzner Cloud backend, split: the node service on every client, with no token.
# Run it with hcloud-controller.nomad.hcl. See docs/hcloud.md.

variable "image" {
  description = "Stowage's container image."
  type        = string
}

variable "env" {
  description = "Further variables for the driver, such as HCLOUD_VOLUME_EXTRA_LABELS."
  type        = map(string)
  default     = {}
}

job "stowage-hcloud-node" {
  type     = "system"
  priority = 90

  group "plugin" {
    # Nomad never replaces a failed allocation of a system job, so keep trying.
    restart {
      mode = "delay"
    }

    task "stowage" {
      driver       = "docker"
      kill_timeout = "30s"
      env          = var.env

      config {
        image      = var.image
        privileged = true
        args       = ["serve", "--backend=hcloud", "--driver-name=csi.hetzner.cloud", "--mode=node"]
      }

      csi_plugin {
        id   = "csi.hetzner.cloud"
        type = "node"
      }

      resources {
        cpu    = 100
        memory = 64
      }
    }
  }
}
