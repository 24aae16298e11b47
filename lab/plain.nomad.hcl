# A runner job of plain processes. lab/plain.py fills in the name, because a job's label cannot be a variable.
variable "command" {
  type = list(string)
}

variable "env" {
  type = map(string)
}

variable "cpu" {
  type = number
}

variable "memory" {
  type = number
}

variable "logs" {
  type    = bool
  default = true
}

job "NAME" {
  type = "batch"

  parameterized {
    payload       = "forbidden"
    meta_required = ["runner_name", "narc_target", "narc_scaleset"]
  }

  group "runner" {
    restart {
      attempts = 0
      mode     = "fail"
    }

    reschedule {
      attempts  = 0
      unlimited = false
    }

    # As in the shipped jobs.
    disconnect {
      lost_after = "5m"
      replace    = false
      reconcile  = "keep_original"
    }

    ephemeral_disk {
      size = 10
    }

    task "runner" {
      driver = "raw_exec"
      env    = var.env

      config {
        command = var.command[0]
        args    = slice(var.command, 1, length(var.command))
      }

      # Two lines: the forge, then the credential.
      template {
        destination = "secrets/credential"
        perms       = "600"
        change_mode = "noop"
        once        = true
        data        = <<-EOT
          {{ with nomadVar (printf "nomad/jobs/NAME/%s" (env "NOMAD_META_runner_name")) -}}
          {{ .forge }}
          {{ .jitconfig }}
          {{- end }}
        EOT
      }

      logs {
        disabled      = !var.logs
        max_files     = 1
        max_file_size = 1
      }

      resources {
        cpu    = var.cpu
        memory = var.memory
      }
    }
  }
}
