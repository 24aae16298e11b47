#!/bin/bash
# Turns a stock Ubuntu 24.04 or Debian 12 cloud image into a runner image. It runs once, as root, in this folder.
# narc puts the operator's additions beside it: extra-packages.txt, runner-options.txt and scripts/.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive

step() { echo "narc: $*"; }

step "turning off what a one-job machine does not need"
# Timers would all fire when a clone's clock jumps, and apt's would take the package lock from under a job.
systemctl stop '*.timer' 'apt-daily*' 'unattended-upgrades*'
# The gettys would take the agent's console, and every clone would share SSH's host keys.
for unit in timers.target unattended-upgrades.service getty.target serial-getty@ttyS0.service ssh.service ssh.socket; do
    ln -sf /dev/null "/etc/systemd/system/$unit"
done
touch /etc/cloud/cloud-init.disabled
# After a job's own apt-get, Ubuntu's needrestart would restart the agent, and so end the job.
rm -f /etc/apt/apt.conf.d/99needrestart
# A panic ends the VM: QEMU exits rather than reboot.
echo 'kernel.panic = -1' >/etc/sysctl.d/90-narc.conf

step "installing packages"
mapfile -t packages < <(grep -hv -e '^#' -e '^$' packages.txt extra-packages.txt)
apt=(apt-get -q -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0)
"${apt[@]}" update --error-on=any
# A bake that is cut short is thrown away, so dpkg need not sync. Nor need it start any service.
apt+=(--yes --no-install-recommends -o Dpkg::Options::=--force-unsafe-io -o Dpkg::Options::=--force-confold)
SYSTEMD_OFFLINE=1 "${apt[@]}" upgrade --with-new-pkgs
SYSTEMD_OFFLINE=1 "${apt[@]}" install -- "${packages[@]}"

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
(cd /opt/narc && python3 -m narc.guest.install --owner runner "${options[@]}" && python3 -m narc.guest.rehearsal)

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

if [ -d scripts ]; then
    # Docker runs, so that a script can pull images.
    env | sed -n '/^[a-z]*_proxy=/p' >/run/narc-docker.env
    systemctl daemon-reload
    systemctl start docker
    for script in scripts/*; do
        step "running $script"
        "$script"
    done
    systemctl stop docker.socket docker.service containerd.service
fi

step "cleaning up"
rm -rf scripts /var/cache/apt/archives/*.deb /var/lib/cloud /var/lib/systemd/random-seed /etc/ssh/ssh_host_*
rm -f /etc/docker/key.json /var/lib/docker/engine-id
: >/etc/machine-id
ln -sf /etc/machine-id /var/lib/dbus/machine-id
sync
fstrim /
