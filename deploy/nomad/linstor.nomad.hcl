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

variable "backup_repository" {
  description = "s3:https://HOST/BUCKET/PREFIX, rest:https://HOST/PATH, or a folder that every client has mounted."
  type        = string
  default     = ""

  validation {
    condition     = regex_replace(var.backup_repository, "^[^/]*(//[^/]*)?@", "") == var.backup_repository
    error_message = "Whoever can read the job would see these credentials. Put them in its Nomad variable; see docs/nomad.md."
  }
}

variable "backup_schedule" {
  description = "For volumes that do not choose: hourly, weekly, an interval, a cron line in UTC, or off. Empty means nightly."
  type        = string
  default     = ""
}

variable "backup_keep" {
  description = "For volumes that do not choose. Empty means 7 last, 7 daily, 4 weekly, 6 monthly."
  type        = string
  default     = ""
}

variable "peer_port" {
  description = "The TCP port on which the plugins reach each other."
  type        = number
  default     = 9812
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
  ports      = concat(var.metrics ? ["health"] : [], ["peer"])
  health_env = var.metrics ? { STOWAGE_HEALTH_LISTEN = "$${NOMAD_ADDR_health}" } : {}
}

# The plugins are peers once they have a secret. Backups and volumes for many nodes need that.
locals {
  find_secret = <<-EOT
    {{- $secret := "" }}{{ if nomadVarExists "nomad/jobs/stowage-linstor/plugin" }}{{ with nomadVar "nomad/jobs/stowage-linstor/plugin" }}
    {{- $secret = .peer_secret.Value }}{{ end }}{{ end -}}
  EOT
}

# None of this is used without a repository.
locals {
  backs_up       = var.backup_repository != ""
  backup_folder  = regex_replace(var.backup_repository, "^local:", "")
  backup_volumes = substr(local.backup_folder, 0, 1) == "/" ? ["${local.backup_folder}:${local.backup_folder}:rslave"] : []

  backup_env = { for name, value in {
    STOWAGE_BACKUP_REPOSITORY    = var.backup_repository
    STOWAGE_BACKUP_PASSWORD_FILE = "$${NOMAD_SECRETS_DIR}/backup-password"
    STOWAGE_BACKUP_SCHEDULE      = var.backup_schedule
    STOWAGE_BACKUP_KEEP          = var.backup_keep
  } : name => value if local.backs_up && value != "" }

  backup_secrets = { for file, template in {
    "backup-password" = "{{ .RESTIC_PASSWORD.Value }}"
    "backup-ca"       = "{{ .RESTIC_CACERT.Value }}"
    "backup.env"      = <<-EOT
      {{ if .RESTIC_CACERT.Value }}RESTIC_CACERT={{ env "NOMAD_SECRETS_DIR" }}/backup-ca{{ end }}
      {{ range .Tuples }}{{ if .K | regexMatch "^(AWS|RESTIC_REST)_[A-Z_]+$" }}
      {{ .K }}={{ .V | trimSpace | toJSON }}
      {{ end }}{{ end }}
    EOT
  } : file => template if local.backs_up }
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
    network {
      dynamic "port" {
        for_each = local.ports
        labels   = [port.value]
        content {
          static = port.value == "peer" ? var.peer_port : 0
        }
      }
    }

    # For Prometheus to find (see docs/monitoring.md), and for the plugins to find each other.
    dynamic "service" {
      for_each = local.ports
      content {
        name     = service.value == "peer" ? "stowage-linstor" : "stowage-metrics"
        provider = "nomad"
        port     = service.value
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
      env          = merge({ LS_CONTROLLERS = var.controllers, STOWAGE_LOG_FORMAT = var.log_format }, local.health_env, local.backup_env)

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

        volumes = length(local.backup_volumes) > 0 ? local.backup_volumes : null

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
        memory = local.backs_up ? 320 : 64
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

      # They have a variable of their own, since `nomad var put` replaces all items and the password must not be lost.
      dynamic "template" {
        for_each = local.backup_secrets
        content {
          destination = "secrets/${template.key}"
          env         = template.key == "backup.env"
          change_mode = template.key == "backup.env" ? "restart" : "noop"
          perms       = "600"
          data        = "{{ with nomadVar \"nomad/jobs/stowage-linstor/plugin\" }}${template.value}{{ end }}"
        }
      }

      template {
        destination = "secrets/peer-secret"
        change_mode = "noop"
        perms       = "600"
        data        = "${local.find_secret}{{- $secret }}"
      }

      template {
        destination = "local/peers.env"
        env         = true
        data        = <<-EOT
          ${local.find_secret}{{ if $secret }}
          STOWAGE_PEER_LISTEN={{ env "NOMAD_ADDR_peer" }}
          STOWAGE_PEER_SECRET_FILE={{ env "NOMAD_SECRETS_DIR" }}/peer-secret
          STOWAGE_PEERS_FILE={{ env "NOMAD_TASK_DIR" }}/peers
          {{ end }}
        EOT
      }

      template {
        destination = "local/peers"
        change_mode = "noop"
        data        = "{{ range nomadService \"stowage-linstor\" }}{{ .Address }}\n{{ end }}"

        wait {
          min = "1s"
          max = "4s"
        }
      }
    }
  }
}
