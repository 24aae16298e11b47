# What the narc service may do. It cannot register a job or read a runner's credential.
# `narc deploy` puts in your namespace and state variable, and repeats the credential block for each runner job.
namespace "narc" {
  capabilities = [
    "list-jobs",    # find its runners
    "read-job",     # check runner jobs, follow allocations and events
    "dispatch-job", # launch a runner
    "scale-job",    # stop a runner; stopping a job outright would need submit-job
  ]

  variables {
    # Credentials: written, listed by path to find orphans, and deleted. Never read.
    path "nomad/jobs/narc-runner-qemu/*" {
      capabilities = ["write", "list", "destroy"]
    }

    # The scale sets that narc serves, and the leader's lock.
    path "narc/*" {
      capabilities = ["write", "read", "list", "destroy"]
    }
  }
}
