#!/bin/bash
# Turns a stock Ubuntu 24.04 or Debian 12 cloud image into a runner image. It runs once, as root, in this folder.
# narc puts the operator's additions beside it: extra-packages.txt, runner-options.txt and scripts/.
set -euo pipefail
shopt -s nullglob
export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1

step() { echo "narc: $*"; }

step "turning off what a one-job machine does not need"
# Timers would all fire when a clone's clock jumps, and apt's would take the package lock from under a job.
mapfile -t timers < <(systemctl list-unit-files --type=timer --state=enabled --no-legend | cut -d' ' -f1)
systemctl --quiet mask --now "${timers[@]}" unattended-upgrades.service serial-getty@ttyS0.service
# Every clone would share the host keys.
systemctl --quiet --no-reload mask ssh.service ssh.socket
rm -f /etc/ssh/ssh_host_*
touch /etc/cloud/cloud-init.disabled
# A panic ends the VM: QEMU exits rather than reboot.
echo 'kernel.panic = -1' >/etc/sysctl.d/90-narc.conf

step "installing packages"
mapfile -t packages < <(grep -hv -e '^#' -e '^$' packages.txt extra-packages.txt)
apt=(apt-get -q -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0)
"${apt[@]}" update --error-on=any
# A bake that is cut short is thrown away, so dpkg need not sync.
"${apt[@]}" install --yes --no-install-recommends -o Dpkg::Options::=--force-unsafe-io -- "${packages[@]}"

step "setting up the runner's user"
useradd --create-home --shell /bin/bash --groups docker runner
cat >/etc/sudoers.d/runner <<'END'
runner ALL=(ALL) NOPASSWD: ALL
Defaults env_keep += "http_proxy https_proxy no_proxy HTTP_PROXY HTTPS_PROXY NO_PROXY DEBIAN_FRONTEND"
END
echo 'DEBIAN_FRONTEND=noninteractive' >>/etc/environment
echo 'APT::Get::Assume-Yes "true";' >/etc/apt/apt.conf.d/90narc

step "installing the runners"
mapfile -t options <runner-options.txt
(cd /opt/narc && python3 -m narc.guest.install --owner runner "${options[@]}")

step "installing the guest agent"
# The agent starts Docker, once it has filled in these files for the site.
mkdir -p /etc/docker /etc/systemd/system/docker.service.d /home/runner/.docker
echo '{}' | tee /etc/docker/daemon.json >/home/runner/.docker/config.json
chown -R runner: /home/runner/.docker
printf '[Service]\nEnvironmentFile=-/run/narc-docker.env\n' >/etc/systemd/system/docker.service.d/narc.conf
cp narc-agent.service /etc/systemd/system
systemctl --quiet --no-reload disable docker.service docker.socket
systemctl --quiet --no-reload enable narc-agent.service
python3 -m compileall -q /opt/narc/narc

for script in scripts/*; do
    step "running $script"
    "$script"
done

step "cleaning up"
systemctl stop docker.socket docker.service containerd.service
apt-get clean
rm -rf scripts /var/lib/cloud /var/lib/systemd/random-seed /etc/docker/key.json /var/lib/docker/engine-id
: >/etc/machine-id
ln -sf /etc/machine-id /var/lib/dbus/machine-id
sync
fstrim /
