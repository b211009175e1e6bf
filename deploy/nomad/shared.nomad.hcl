# Stowage's shared backend: volumes on a filesystem that every client has mounted. See docs/nomad.md.

variable "image" {
  description = "Stowage's container image."
  type        = string
}

variable "pool" {
  description = "The folder that holds the volumes, at the same path on every client."
  type        = string
}

variable "encryption" {
  description = "Whether to read encryption_key from the Nomad variable nomad/jobs/stowage-shared/plugin/stowage."
  type        = bool
  default     = false
}

variable "headroom" {
  description = "What reservations and copies leave free in the pool, such as 5G or 10%. Empty means 1% up to 1 GiB."
  type        = string
  default     = ""
}

variable "peer_port" {
  description = "The TCP port on which the clients reach each other."
  type        = number
  default     = 9811
}

variable "forget_nodes" {
  description = "Clients that are gone for good, with commas between. Their volumes count as unmounted."
  type        = string
  default     = ""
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

variable "log_format" {
  description = "text, or json for one object a line."
  type        = string
  default     = "text"
}

variable "node_pool" {
  description = "The node pool to run in."
  type        = string
  default     = "all"
}

locals {
  headroom_env = var.headroom != "" ? { STOWAGE_HEADROOM = var.headroom } : {}
  key_env      = var.encryption ? { STOWAGE_ENCRYPTION_KEY_FILE = "$${NOMAD_SECRETS_DIR}/encryption-key" } : {}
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

job "stowage-shared" {
  type      = "system"
  node_pool = var.node_pool

  # Above the workloads, which cannot start without it.
  priority = 90

  # Nomad takes some seconds to notice a plugin. Waiting for that lets a volume be made as soon as `job run` returns.
  update {
    max_parallel     = 1
    min_healthy_time = "15s"
  }

  group "plugin" {
    network {
      port "peer" {
        static = var.peer_port
      }
      port "health" {}
    }

    service {
      name     = "stowage-shared"
      provider = "nomad"
      port     = "peer"

      check {
        type     = "http"
        port     = "health"
        path     = "/readyz"
        interval = "5s"
        timeout  = "5s"

        # A remount above the pool never reaches a running container. A new one sees it.
        check_restart {
          limit = 6
          grace = "30s"
        }
      }
    }

    # For Prometheus to find. See docs/monitoring.md.
    service {
      name     = "stowage-metrics"
      provider = "nomad"
      port     = "health"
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
      env          = merge({ STOWAGE_LOG_FORMAT = var.log_format }, local.headroom_env, local.key_env, local.backup_env)

      config {
        image        = var.image
        privileged   = true
        network_mode = "host"
        volumes      = concat(["${var.pool}:/pool:rslave"], local.backup_volumes)

        args = [
          "serve",
          "--backend=shared",
          "--pool=/pool",
          "--node-id=${node.unique.name}",
          "--peer-listen=${NOMAD_ADDR_peer}",
          "--peers-file=${NOMAD_TASK_DIR}/peers",
          "--peer-secret-file=${NOMAD_SECRETS_DIR}/peer-secret",
          "--forget-nodes=${var.forget_nodes}",
          "--health-listen=${NOMAD_ADDR_health}",
        ]

        # mkfs and fsck of a large filesystem need far more than the memory that is reserved below.
        memory_hard_limit = 4096
      }

      # With plugin.policy.hcl, this lets stowage see which namespace has which volume.
      identity {
        file = true
      }

      csi_plugin {
        id   = "shared.stowage.csi"
        type = "monolith"
      }

      resources {
        cpu    = 100
        memory = local.backs_up ? 320 : 64
      }

      # Stowage reads this file and the next at each use, so neither needs a restart.
      template {
        destination = "local/peers"
        change_mode = "noop"
        data        = <<-EOT
          {{ range nomadService "stowage-shared" }}
          {{ .Address }}
          {{ end }}
        EOT

        wait {
          min = "1s"
          max = "4s"
        }
      }

      template {
        destination          = "secrets/peer-secret"
        change_mode          = "noop"
        perms                = "600"
        error_on_missing_key = true
        data                 = "{{ with nomadVar \"nomad/jobs/stowage-shared\" }}{{ .peer_secret }}{{ end }}"
      }

      dynamic "template" {
        for_each = local.key_env
        content {
          destination          = "secrets/encryption-key"
          change_mode          = "noop"
          perms                = "600"
          error_on_missing_key = true
          data                 = "{{ with nomadVar \"nomad/jobs/stowage-shared/plugin/stowage\" }}{{ .encryption_key }}{{ end }}"
        }
      }

      # A constraint would skip such a client in silence, and Docker's refusal does not name the setting.
      template {
        destination = "local/client-check"
        change_mode = "noop"
        data        = <<-EOT
          {{ $privileged := env "attr.driver.docker.privileged.enabled" }}
          {{ $volumes := env "attr.driver.docker.volumes.enabled" }}
          {{ $fix := "set allow_privileged = true and volumes { enabled = true } in this client's docker plugin, then restart it" }}
          {{ if not (and $privileged $volumes) }}{{ sprig_fail $fix }}{{ end }}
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
          data        = "{{ with nomadVar \"nomad/jobs/stowage-shared/plugin\" }}${template.value}{{ end }}"
        }
      }
    }
  }
}
