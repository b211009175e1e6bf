# Stowage's LINSTOR backend, with controller and node in one task on every client. See docs/nomad.md.

variable "image" {
  description = "Stowage's container image."
  type        = string
}

variable "controllers" {
  description = "The URLs of LINSTOR's controllers, with commas between."
  type        = string
}

variable "satellite" {
  description = "The name that LINSTOR has for a client."
  type        = string
  default     = "$${node.unique.name}"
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
  description = "The node pool to run in. Each of its clients must be a LINSTOR satellite."
  type        = string
  default     = "all"
}

locals {
  ports      = var.metrics ? ["health"] : []
  health_env = var.metrics ? { STOWAGE_HEALTH_LISTEN = "$${NOMAD_ADDR_health}" } : {}
}

job "stowage-linstor" {
  type      = "system"
  node_pool = var.node_pool
  priority  = 90

  # Nomad takes some seconds to notice a plugin. Waiting for that lets a volume be made as soon as `job run` returns.
  update {
    max_parallel     = 1
    min_healthy_time = "15s"
  }

  group "plugin" {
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

    # Nomad never replaces a failed allocation of a system job, so keep trying.
    restart {
      mode     = "delay"
      attempts = 5
      interval = "2m"
      delay    = "5s"
    }

    task "stowage" {
      driver       = "docker"
      kill_timeout = "30s"
      env          = merge({ LS_CONTROLLERS = var.controllers, STOWAGE_LOG_FORMAT = var.log_format }, local.health_env)

      config {
        image      = var.image
        privileged = true
        # So that a controller on the client's own loopback address is in reach.
        network_mode = "host"

        args = [
          "serve",
          "--backend=linstor",
          "--driver-name=linstor.csi.linbit.com",
          "--node-id=${var.satellite}",
          # Nomad wants a volume's topology to equal a client's, so a client's must have nothing but its name.
          "--linstor-label-by-storage-pool=false",
        ]

        # mkfs and fsck of a large filesystem need far more than the memory that is reserved below.
        memory_hard_limit = 4096
      }

      # With plugin.policy.hcl, this lets stowage see which namespace has which volume.
      identity {
        file = true
      }

      csi_plugin {
        id   = "linstor.csi.linbit.com"
        type = "monolith"
      }

      resources {
        cpu    = 100
        memory = 64
      }

      # The job's Nomad variable is optional, and so is each of its items. JSON keeps the lines of a PEM file together.
      template {
        destination = "secrets/linstor.env"
        env         = true
        data        = <<-EOT
          {{ if nomadVarExists "nomad/jobs/stowage-linstor" }}{{ with nomadVar "nomad/jobs/stowage-linstor" }}
          {{ with .username.Value }}LS_USERNAME={{ . | trimSpace | toJSON }}{{ end }}
          {{ with .password.Value }}LS_PASSWORD={{ . | trimSpace | toJSON }}{{ end }}
          {{ with .ca.Value }}LS_ROOT_CA={{ . | toJSON }}{{ end }}
          {{ with .certificate.Value }}LS_USER_CERTIFICATE={{ . | toJSON }}{{ end }}
          {{ with .key.Value }}LS_USER_KEY={{ . | toJSON }}{{ end }}
          {{ if .token.Value }}LS_BEARER_TOKEN_FILE={{ env "NOMAD_SECRETS_DIR" }}/token{{ end }}
          {{ end }}{{ end }}
        EOT
      }

      template {
        destination = "secrets/token"
        perms       = "600"
        data        = <<-EOT
          {{- if nomadVarExists "nomad/jobs/stowage-linstor" }}{{ with nomadVar "nomad/jobs/stowage-linstor" -}}
          {{ .token.Value }}
          {{- end }}{{ end -}}
        EOT
      }
    }
  }
}
