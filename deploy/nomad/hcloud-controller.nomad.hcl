# Stowage's Hetzner Cloud backend, split: the controller, which alone has the token and needs no privileges.
# Run it with hcloud-node.nomad.hcl. See docs/hcloud.md.

variable "image" {
  description = "Stowage's container image."
  type        = string
}

variable "env" {
  description = "Further variables for the driver, such as HCLOUD_VOLUME_EXTRA_LABELS."
  type        = map(string)
  default     = {}
}

variable "log_format" {
  description = "text, or json for one object a line."
  type        = string
  default     = "text"
}

variable "metrics" {
  description = "Serve metrics, with no authentication, on a port of each client's network interface."
  type        = bool
  default     = false
}

variable "node_pool" {
  description = "The node pool to run in."
  type        = string
  default     = "all"
}

locals {
  ports      = var.metrics ? ["health"] : []
  health_env = var.metrics ? { STOWAGE_HEALTH_LISTEN = ":$${NOMAD_PORT_health}" } : {}
}

job "stowage-hcloud" {
  node_pool = var.node_pool
  priority  = 90

  # Nomad takes some seconds to notice a plugin. Waiting for that lets a volume be made as soon as `job run` returns.
  update {
    max_parallel     = 1
    min_healthy_time = "15s"
  }

  group "plugin" {
    # While it has no controller, as when a drain moves the only one, Nomad frees a volume without detaching it.
    count = 2

    spread {
      attribute = "${node.unique.id}"
      weight    = 100
    }

    dynamic "network" {
      for_each = local.ports
      content {
        port "health" {}
      }
    }

    # For Prometheus to find. See docs/monitoring.md.
    dynamic "service" {
      for_each = local.ports
      content {
        name     = "stowage-metrics"
        provider = "nomad"
        port     = "health"
      }
    }

    task "stowage" {
      driver       = "docker"
      kill_timeout = "30s"
      env          = merge({ STOWAGE_LOG_FORMAT = var.log_format }, local.health_env, var.env)

      config {
        image = var.image
        ports = local.ports
        args  = ["serve", "--backend=hcloud", "--driver-name=csi.hetzner.cloud", "--mode=controller"]
      }

      # With plugin.policy.hcl, this lets stowage see which namespace has which volume.
      identity {
        file = true
      }

      csi_plugin {
        id   = "csi.hetzner.cloud"
        type = "controller"
      }

      resources {
        cpu    = 100
        memory = 64
      }

      template {
        destination          = "secrets/token.env"
        env                  = true
        error_on_missing_key = true
        data                 = "HCLOUD_TOKEN={{ with nomadVar \"nomad/jobs/stowage-hcloud\" }}{{ .token }}{{ end }}"
      }
    }
  }
}
