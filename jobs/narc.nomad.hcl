# The narc service: a leader and a standby, run from the copy of narc that `narc node install` found on the node.
# `narc deploy` registers it. By hand, store the configuration and each file under the name that it has there:
#   nomad var put -namespace narc nomad/jobs/narc narc.toml=@narc.toml secrets/token=@secrets/token
#   nomad acl policy apply -namespace narc -job narc narc-service acl/service.hcl
#   nomad job run -var-file=narc.vars.hcl jobs/narc.nomad.hcl

variable "namespace" {
  type    = string
  default = "narc"
}

variable "node_pool" {
  type    = string
  default = "default"
}

variable "replicas" {
  type    = number
  default = 2
}

variable "port" {
  description = "For /healthz, /metrics and /status. With 0 Nomad chooses; a fixed one needs a node for each replica."
  type        = number
  default     = 0
}

variable "host_network" {
  description = "The Nomad host network to listen on. The port asks for no password, so keep it off the internet."
  type        = string
  default     = "default"
}

variable "memory" {
  type    = number
  default = 256
}

variable "env" {
  description = "More environment variables, such as https_proxy."
  type        = map(string)
  default     = {}
}

job "narc" {
  namespace = var.namespace
  node_pool = var.node_pool

  constraint {
    attribute = "${meta.narc_bin}"
    operator  = "is_set"
  }

  group "narc" {
    count = var.replicas

    # No deployments: once one has failed, Nomad replaces none of its replicas until the job changes.
    update {
      max_parallel = 0
    }

    reschedule {
      delay          = "5s"
      delay_function = "exponential"
      max_delay      = "30s"
      unlimited      = true
    }

    # /healthz also fails while a forge is down, which must not hold up a drain.
    migrate {
      health_check     = "task_states"
      min_healthy_time = "3s"
    }

    restart {
      attempts = 5
      interval = "5m"
      delay    = "2s"
      mode     = "fail"
    }

    network {
      port "http" {
        static       = var.port
        host_network = var.host_network
      }
    }

    ephemeral_disk {
      size = 120
    }

    service {
      name     = "narc"
      provider = "nomad"
      port     = "http"

      dynamic "check" {
        for_each = ["/healthz", "/healthz/config"]
        content {
          name     = check.value
          type     = "http"
          path     = check.value
          interval = "2s"
          timeout  = "2s"
        }
      }
    }

    task "narc" {
      driver = "raw_exec"
      # Not `narc`, the user of every runner's QEMU. The node's raw_exec plugin must allow uid 65534.
      user = "nobody"

      # Nomad leaves a task's folders open to all, so another user could swap the configuration or the API socket.
      # It gives them to `nobody`, which is why that user, and no other, can close them.
      config {
        command = "/bin/sh"
        args = ["-c", <<-END
          set -e
          chmod 700 . secrets
          planted=$(find . secrets -maxdepth 1 ! -user root ! -user nobody)
          [ -z "$planted" ] || { echo "Another user put files here: $planted" >&2; exit 1; }
          exec "$0" run
        END
        , "${meta.narc_bin}"]
      }

      # Not in a file: another user could have opened that before Nomad wrote to it.
      identity {
        env = true
      }

      env = merge(var.env, {
        # Paths that are short enough for a socket, and the same for every replica.
        NOMAD_ADDR           = "unix://secrets/api.sock"
        NARC_CONFIG          = "/proc/self/cwd/secrets/narc.json"
        NARC_LISTEN          = "${NOMAD_ADDR_http}"
        NARC_NOMAD_NAMESPACE = var.namespace
      })

      # One file for the configuration and all its secrets, so that they change together and a new one needs no restart.
      template {
        destination   = "secrets/narc.json"
        data          = "{{ with nomadVar \"nomad/jobs/narc\" }}{{ .Parent.Items | toJSON }}{{ end }}"
        uid           = 65534
        perms         = "0600"
        change_mode   = "signal"
        change_signal = "SIGHUP"
        splay         = "0s"

        wait {
          min = "200ms"
          max = "1s"
        }
      }

      resources {
        cpu    = 200
        memory = var.memory
      }
    }
  }
}
