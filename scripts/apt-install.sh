#!/bin/sh
# Installs Debian packages for their programs alone: no service starts, now or at the next boot. Run as root.
set -eu

# Debian asks this file before it starts a service, and 101 means no. A policy that exists already is kept.
policy=/usr/sbin/policy-rc.d
if [ ! -e "$policy" ]; then
  trap 'rm -f "$policy"' EXIT
  trap 'exit 1' HUP INT TERM
  printf '#!/bin/sh\nexit 101\n' >"$policy"
  chmod +x "$policy"
fi

export DEBIAN_FRONTEND=noninteractive
# One broken third-party source fails the update, though the packages may well install.
apt-get update -qq || true
apt-get install -y -qq --no-install-recommends "$@"

for package in "$@"; do
  case $package in
    redis-server) service=redis-server ;;
    etcd-server) service=etcd ;;
    prometheus) service=prometheus ;;
    *) continue ;;
  esac
  if [ -d /run/systemd/system ]; then
    systemctl disable --now "$service"
  else
    update-rc.d "$service" disable
  fi
done
