# Attach this to a runner job, whose children inherit it:
#   nomad acl policy apply -namespace narc -job narc-runner-qemu narc-runner-qemu acl/runner.hcl
# It lets the job's template read a credential. The token stays with the Nomad client and never enters a guest.
namespace "narc" {
  variables {
    path "nomad/jobs/narc-runner-qemu/*" {
      capabilities = ["read"]
    }
  }
}
