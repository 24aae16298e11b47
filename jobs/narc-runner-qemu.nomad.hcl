# A fresh VM for one runner. narc dispatches this job; register it once for each shape:
#   nomad job run -var-file=NAME.vars.hcl jobs/narc-runner-qemu.nomad.hcl
# Give narc-upkeep.nomad.hcl the same file. The two jobs declare the same variables.

variable "name" {
  description = "The runner job's id, which a scale set's `job` names."
  type        = string
  default     = "narc-runner-qemu"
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

variable "image_url" {
  description = "A stock cloud image, or one from `narc image build`. Prefer a dated release, which never changes."
  type        = string
  default     = "https://cloud-images.ubuntu.com/releases/noble/release/ubuntu-24.04-server-cloudimg-amd64.img"
}

variable "image_sha256" {
  description = "The image's checksum. Ubuntu lists it in SHA256SUMS, beside the image."
  type        = string

  validation {
    condition     = strlen(trimspace(var.image_sha256)) == 64
    error_message = "The image_sha256 must be 64 hexadecimal digits."
  }
}

variable "cpus" {
  type    = number
  default = 2
}

variable "mhz_per_cpu" {
  description = "What Nomad reserves for each CPU. A VM may use more while the node has it to spare."
  type        = number
  default     = 1000
}

variable "memory" {
  description = "The guest's memory in MB. Nomad reserves more, for QEMU itself."
  type        = number
  default     = 4096
}

variable "disk" {
  description = "The guest's disk in MB."
  type        = number
  default     = 20480
}

variable "accelerator" {
  description = "kvm, or tcg for software emulation."
  type        = string
  default     = "kvm"

  validation {
    condition     = contains(["kvm", "tcg"], lower(var.accelerator))
    error_message = "The accelerator must be kvm or tcg."
  }
}

variable "resume" {
  description = "Resume a saved machine. False boots each VM."
  type        = bool
  default     = true
}

variable "packages" {
  description = "More packages to bake in."
  type        = list(string)
  default     = []
}

variable "scripts" {
  description = "The text of scripts to run as root at the end of the bake."
  type        = list(string)
  default     = []
}

variable "image_disk" {
  description = "The disk while baking, in MB. By default 10240, or `disk` if that is less."
  type        = number
  default     = null
}

variable "max_age_days" {
  description = "Bake again after this long, for security updates."
  type        = number
  default     = 7
}

variable "runner_version" {
  description = "Of GitHub's runner: latest, a version, or none."
  type        = string
  default     = "latest"
}

variable "runner_mirror" {
  description = "Where to get GitHub's runner instead. docs/images.md has the layout."
  type        = string
  default     = ""
}

variable "gitea_runner_version" {
  description = "Of Gitea's runner: a version, or none. By default the one that narc names."
  type        = string
  default     = ""
}

variable "gitea_runner_mirror" {
  description = "Where to get Gitea's runner instead."
  type        = string
  default     = ""
}

variable "proxy" {
  description = "The HTTP proxy for downloads, the bake, Docker and jobs."
  type        = string
  default     = ""
}

variable "no_proxy" {
  description = "Hosts to reach without it, with commas between."
  type        = string
  default     = ""
}

variable "ca_certificates" {
  description = "More certificates to trust, in PEM form."
  type        = string
  default     = ""
}

variable "docker_mirror" {
  description = "A registry mirror for Docker."
  type        = string
  default     = ""
}

variable "env" {
  description = "Environment variables for every job. Anyone who may read this job can see them."
  type        = map(string)
  default     = {}
}

variable "cache_unused_days" {
  description = "The upkeep job removes images and templates that have not been used for this long."
  type        = number
  default     = 7
}

variable "cache_max_gb" {
  description = "The upkeep job removes the least recently used until a node's cache is this small."
  type        = number
  default     = 50
}

locals {
  accelerator = lower(var.accelerator)
  # QEMU's own memory and the guest's page tables. An emulator also keeps up to 1 GB of translated code.
  headroom = 384 + ceil(var.memory / 64) + (local.accelerator == "tcg" ? 1024 : 0)
  # A dollar sign is escaped so that Nomad leaves the variables in a recipe's scripts alone.
  vm = replace(jsonencode({
    job          = "${var.namespace}/${var.name}"
    image_url    = var.image_url
    image_sha256 = var.image_sha256
    cpus         = var.cpus
    memory       = var.memory
    disk         = var.disk
    accelerator  = local.accelerator
    resume       = var.resume
    recipe = {
      packages             = var.packages
      scripts              = var.scripts
      image_disk           = var.image_disk
      max_age_days         = var.max_age_days
      runner_version       = var.runner_version
      runner_mirror        = var.runner_mirror
      gitea_runner_version = var.gitea_runner_version
      gitea_runner_mirror  = var.gitea_runner_mirror
      proxy                = var.proxy
      no_proxy             = var.no_proxy
      ca_certificates      = var.ca_certificates
      docker_mirror        = var.docker_mirror
      env                  = var.env
    }
  }), "$", "\\u0024")
}

job "narc-runner-qemu" {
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

  # Older qemu drivers lack machine_type, and expand NOMAD_ALLOC_DIR to a path that is not the node's.
  constraint {
    attribute = "${attr.nomad.version}"
    operator  = "version"
    value     = ">= 1.11.2"
  }

  constraint {
    attribute = "${attr.cpu.arch}"
    value     = "amd64"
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
      size = var.disk + 100
    }

    task "prepare" {
      driver = "raw_exec"
      user   = "narc"

      lifecycle {
        hook = "prestart"
      }

      config {
        command = "${meta.narc_bin}"
        args = [
          "node", "prepare",
          "--cache", "${meta.narc_cache}",
          "--dns", "${meta.narc_dns}",
          "--into", "${NOMAD_ALLOC_DIR}/data",
          "--credential", "${NOMAD_ALLOC_DIR}/../vm/secrets/credential",
          "--hostname", "${NOMAD_META_runner_name}",
        ]
      }

      env {
        NARC_VM = local.vm
      }

      # Enough to bake. It costs nothing: Nomad reserves the larger of the two tasks' resources, not their sum.
      resources {
        cpu    = var.cpus * var.mhz_per_cpu
        memory = var.memory + local.headroom
      }

      logs {
        max_files     = 2
        max_file_size = 5
      }
    }

    task "vm" {
      driver = "qemu"
      user   = "narc"

      # narc/node/machine.py builds the template with the same options, and writes the devices to machine.cfg.
      config {
        image_path      = "${NOMAD_ALLOC_DIR}/data/disk.qcow2"
        drive_interface = "none"
        machine_type    = "q35"
        accelerator     = local.accelerator
        args = concat([
          # The driver gives the guest all of the task's memory. The last -m wins, and leaves QEMU its headroom.
          "-m", "${var.memory}M",
          "-smp", format("%d", var.cpus),
          "-cpu", local.accelerator == "kvm" ? "host" : "Nehalem",
          "-nodefaults", "-no-user-config", "-no-reboot",
          "-serial", "stdio",
          "-sandbox", "on,obsolete=deny,elevateprivileges=deny,resourcecontrol=deny",
          "-readconfig", "${NOMAD_ALLOC_DIR}/data/machine.cfg",
          # Writes go to a file in TMPDIR that is unlinked once open, so the space is back however QEMU ends.
          "-snapshot",
        ], var.resume ? ["-incoming", "defer"] : [])
      }

      env {
        TMPDIR = "${NOMAD_TASK_DIR}"
      }

      # The guest reads this as a disk, whose size it learned when the template booted.
      template {
        destination = "secrets/credential"
        change_mode = "noop"
        data        = <<-END
          {{- with nomadVar (printf "nomad/jobs/%s/%s" (env "NOMAD_JOB_PARENT_ID") (env "NOMAD_META_runner_name")) -}}
          {{- printf "%-65536s" (printf "%s\n%s" .forge.Value .jitconfig.Value) -}}
          {{- end -}}
        END
      }

      resources {
        cpu    = var.cpus * var.mhz_per_cpu
        memory = var.memory + local.headroom
      }

      logs {
        max_files     = 2
        max_file_size = 5
      }
    }
  }
}
