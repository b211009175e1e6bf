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
  default     = 9813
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

# The plugins are peers once they have a secret. Backups and volumes for many nodes need that. A controller does
# not listen, but learns the nodes' port from STOWAGE_PEER_LISTEN.
locals {
  find_secret = <<-EOT
    {{- $secret := "" }}{{ if nomadVarExists "nomad/jobs/stowage-hcloud/plugin" }}{{ with nomadVar "nomad/jobs/stowage-hcloud/plugin" }}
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
      env          = merge({ STOWAGE_LOG_FORMAT = var.log_format }, local.health_env, local.backup_env, var.env)

      config {
        image = var.image
        ports = local.ports
        args  = ["serve", "--backend=hcloud", "--driver-name=csi.hetzner.cloud", "--mode=controller"]

        volumes = length(local.backup_volumes) > 0 ? local.backup_volumes : null

        # Checking and pruning a large repository need more than the memory that is reserved below.
        memory_hard_limit = local.backs_up ? 4096 : null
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
        memory = local.backs_up ? 320 : 64
      }

      template {
        destination          = "secrets/token.env"
        env                  = true
        error_on_missing_key = true
        data                 = "HCLOUD_TOKEN={{ with nomadVar \"nomad/jobs/stowage-hcloud\" }}{{ .token }}{{ end }}"
      }

      # They have a variable of their own, since `nomad var put` replaces all items and the password must not be lost.
      dynamic "template" {
        for_each = local.backup_secrets
        content {
          destination = "secrets/${template.key}"
          env         = template.key == "backup.env"
          change_mode = template.key == "backup.env" ? "restart" : "noop"
          perms       = "600"
          data        = "{{ with nomadVar \"nomad/jobs/stowage-hcloud/plugin\" }}${template.value}{{ end }}"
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
          STOWAGE_PEER_LISTEN=:${var.peer_port}
          STOWAGE_PEER_SECRET_FILE={{ env "NOMAD_SECRETS_DIR" }}/peer-secret
          STOWAGE_PEERS_FILE={{ env "NOMAD_TASK_DIR" }}/peers
          {{ end }}
        EOT
      }

      template {
        destination = "local/peers"
        change_mode = "noop"
        data        = "{{ range nomadService \"stowage-hcloud\" }}{{ .Address }}\n{{ end }}"

        wait {
          min = "1s"
          max = "4s"
        }
      }
    }
  }
}
