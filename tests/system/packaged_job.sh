#!/bin/bash
# Follows docs/packages.md, as a service in a guest that has booted systemd from a clean root.
# /dev/vdb to /dev/vdd are empty disks.

set -Eeuxo pipefail
trap 'journalctl --no-pager -n 150 -u "ark-*" -u etcd' ERR

eventually() {
  local deadline=$((SECONDS + 120))
  until "$@"; do
    ((SECONDS < deadline))
    sleep 1
  done
}
property_is() { [[ $(systemctl show --value -p "$2" "$1") == "$3" ]]; }
has_devices() { [[ $(ark device ls | grep -c ' up ') == 3 ]]; }
has_store() { ark store ls | grep -q /var/lib/ark-store; }
io() { ark exec qemu-io -f raw "$@"; }
as() { setpriv --reuid "$1" --clear-groups --regid nogroup "${@:2}"; }

[[ -z $(systemctl list-units --plain --no-legend --state=active 'ark-*') ]]

ARK_DIR=/var/lib/ark ark cluster init --credentials-only --address 127.0.0.1

echo 'alow-uid = ["nobody"]' >>/etc/ark/agent.toml
systemctl start ark-agent
eventually property_is ark-agent ActiveState failed
property_is ark-agent NRestarts 0
eventually journalctl -u ark-agent --grep "/etc/ark/agent.toml:\d+: .*'alow-uid'.*'allow-uid'"
sed -i 's/^alow/allow/; s/$/\r/' /etc/ark/agent.toml
echo 'allow-uid = ["nobody"]' >>/etc/ark/nbd.toml

units=(ark-manager ark-store ark-agent ark-nbd ark-libvirt)
for disk in /dev/vd{b,c,d}; do
  units+=("$(systemd-escape --template ark-chunk@.service --path "$disk")")
done
systemctl enable --now "${units[@]}"
eventually has_devices
eventually has_store
ark pool create default --domain device
ark wait

ark create db 32M
io -c 'write -P 1 0 4M' ark://db
ark sync db
good=$(date +%s.%N)
io -c 'write -P 2 0 4M' ark://db
ark sync db
ark restore "db@$good" rescued --wait
if as nobody ark exec qemu-io -f raw -c 'read 0 4k' ark://rescued; then false; fi
ark grant add db rescued --user nobody
as nobody ark exec qemu-io -f raw -c 'read -P 1 0 4M' ark://rescued
gateway='nbd+unix:///ark/db?socket=/var/lib/ark/nbd.sock'
as nobody qemu-io -f raw -c 'read -P 2 0 4M' -c 'write -P 3 0 1M' "$gateway"
if as daemon qemu-io -f raw -c 'read 0 4k' "$gateway"; then false; fi

# Each daemon renews its own credential, and reads no other.
ark credential rotate --all --timeout 120 --json | grep '"behind": \[\]'
if as nobody ark ls; then false; fi
for role in administrator manager storage; do
  if runuser -u ark -- cat "/var/lib/ark/credentials/$role/credential.pem"; then false; fi
done
if journalctl -u 'ark-*' --grep 'old credential'; then false; fi
ark audit | grep 'rotate the credentials'

ark libvirt setup | grep 'systemctl enable --now ark-libvirt'
grep "ARK_DIR='/var/lib/ark'" /etc/libvirt/hooks/qemu.d/ark

for unit in "${units[@]}"; do property_is "$unit" NRestarts 0; done
for unit in ark-chunk@dev-vdb ark-agent ark-nbd; do
  systemctl kill --signal KILL "$unit"
  eventually property_is "$unit" NRestarts 1
done
eventually qemu-io -f raw -r -c 'read -P 3 0 1M' "$gateway"
ark wait
ark status

# Purging stops the daemons, and leaves the history.
dpkg --purge ark-standalone ark-chunk ark-store
[[ -z $(systemctl list-units --plain --no-legend --state=active 'ark-chunk@*' 'ark-store*') ]]
ark --store-dir /var/lib/ark-store export "db@$good" /tmp/good.raw
qemu-io -f raw -c 'read -P 1 0 4M' /tmp/good.raw
echo "The job is done."
