# A fresh container for one runner, for work that you trust: it shares the node's kernel.
# narc dispatches this job; register it once for each image and size:
#   nomad job run -var image=IMAGE jobs/narc-runner-podman.nomad.hcl

variable "name" {
  description = "The runner job's id, which a scale set's `job` names."
  type        = string
  default     = "narc-runner-podman"
}

variable "namespace" {
  type    = string
  default = "narc"
}

variable "node_pool" {
  type    = string
  default = "default"
}

variable "labels" {
  description = "Run only on nodes whose narc_labels has all of these, or is *. With none, only on the latter."
  type        = list(string)
  default     = []
}

variable "priority" {
  description = "Nomad's default is 50. CI must not outrank production."
  type        = number
  default     = 20
}

variable "image" {
  description = "An image made from images/container/Containerfile. The default must be built on each node."
  type        = string
  default     = "localhost/narc-runner-ubuntu"
}

variable "cpus" {
  type    = number
  default = 2
}

variable "mhz_per_cpu" {
  description = "What Nomad reserves for each CPU. A container may use more while the node has it to spare."
  type        = number
  default     = 1000
}

variable "memory" {
  description = "The container's memory limit in MB."
  type        = number
  default     = 4096
}

variable "disk" {
  description = "The MB that Nomad reserves. Nothing holds a container to it."
  type        = number
  default     = 10240
}

variable "devices" {
  description = "Devices of the node to pass in, such as a GPU's."
  type        = list(string)
  default     = []
}

variable "privileged" {
  description = "Lets jobs run containers of their own, and so gives every job root on the node. See docs/podman.md."
  type        = bool
  default     = false
}

variable "proxy" {
  description = "An HTTP proxy for the runner and its jobs."
  type        = string
  default     = ""
}

variable "no_proxy" {
  description = "Hosts to reach without the proxy, with commas between."
  type        = string
  default     = ""
}

variable "ca_certificates" {
  description = "Certificates to trust besides the image's, in PEM form."
  type        = string
  default     = ""

  validation {
    condition     = regex_replace(var.ca_certificates, "(?s).*-----BEGIN CERTIFICATE-----.*", "") == ""
    error_message = "The ca_certificates must be certificates in PEM form, not the name of a file."
  }

  validation {
    condition     = replace(var.ca_certificates, "PRIVATE KEY-----", "") == var.ca_certificates
    error_message = "The ca_certificates hold a private key, which every job could read. Give only the certificates."
  }
}

variable "env" {
  description = "Environment variables for jobs."
  type        = map(string)
  default     = {}
}

job "narc-runner-podman" {
  id        = var.name
  name      = var.name
  type      = "batch"
  namespace = var.namespace
  node_pool = var.node_pool
  priority  = var.priority

  dynamic "constraint" {
    for_each = length(var.labels) > 0 ? var.labels : ["*"]
    content {
      attribute = "${meta.narc_labels}"
      operator  = "set_contains_any"
      value     = "*,${constraint.value}"
    }
  }

  parameterized {
    payload       = "forbidden"
    meta_required = ["runner_name", "narc_target", "narc_scaleset"]
  }

  group "runner" {
    # A credential works once.
    restart {
      attempts = 0
      mode     = "fail"
    }
    reschedule {
      attempts  = 0
      unlimited = false
    }

    # A job outlives a restart or upgrade of its node's agent, even one that takes minutes.
    disconnect {
      lost_after = "5m"
      replace    = false
      reconcile  = "keep_original"
    }

    network {
      mode = "cni/narc"
    }

    ephemeral_disk {
      size = var.disk
    }

    task "prepare" {
      driver = "raw_exec"
      user   = "narc"

      lifecycle {
        hook = "prestart"
      }

      # With no image to prepare, this only proves that the firewall is in force.
      config {
        command = "${meta.narc_bin}"
        args    = ["node", "prepare"]
      }

      resources {
        cpu    = var.cpus * var.mhz_per_cpu
        memory = 128
      }

      logs {
        max_files     = 1
        max_file_size = 1
      }
    }

    task "container" {
      driver = "podman"
      # Time for the runner to tell the forge that it is leaving.
      kill_timeout = "20s"

      config {
        image      = var.image
        hostname   = "runner"
        privileged = var.privileged
        devices    = var.devices
        cap_drop   = var.privileged ? [] : ["MKNOD", "NET_RAW"]
        pids_limit = 8192

        # sudo looks up the host's name each time.
        extra_hosts = ["runner:127.0.0.1"]

        # Hide the driver's own mounts, through links in the image. /secrets holds Nomad's API socket, and what a job
        # wrote to the other two would stay on the node's disk.
        volumes = [
          "secrets/runner:/opt/narc/cover/secrets:ro",
          "local:/opt/narc/cover/alloc:ro",
          "local:/opt/narc/cover/local:ro",
        ]
      }

      env {
        # A dollar sign is escaped so that Nomad leaves it alone.
        NARC_SITE = replace(jsonencode({
          proxy           = trimspace(var.proxy)
          no_proxy        = var.no_proxy
          ca_certificates = var.ca_certificates
          env             = var.env
        }), "$", "\\u0024")
      }

      template {
        destination = "secrets/runner/credential"
        perms       = "0600"
        change_mode = "noop"
        data        = <<-END
          {{- with nomadVar (printf "nomad/jobs/%s/%s" (env "NOMAD_JOB_PARENT_ID") (env "NOMAD_META_runner_name")) -}}
          {{ .forge.Value }}
          {{ .jitconfig.Value }}
          {{- end -}}
        END
      }

      resources {
        cpu    = var.cpus * var.mhz_per_cpu
        memory = var.memory
      }

      logs {
        max_files     = 2
        max_file_size = 5
      }
    }
  }
}
