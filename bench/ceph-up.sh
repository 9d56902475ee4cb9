#!/bin/bash
# Usage: ceph-up.sh DIR [stop]
#
# Starts or stops a throw-away Ceph on loopback: a monitor, a manager and three BlueStore OSDs on
# files, with a three-replica pool "rbd" and no authentication. DIR must be new or empty. Clients
# use DIR/ceph.conf.
#
# PORT is the first of a hundred ports, and OSD_MIB the size of each OSD. TUNED=1 suits a two-core
# host: few threads, no op tracker, and tcmalloc. TESTING=1 is for the tests: cephx, with the
# administrator's key in DIR/keyring, sparse files, and monitors that answer without delay.
set -euo pipefail

dir=$(realpath -m "${1:?usage: $0 DIR [stop]}")
port=${PORT:-23300}
osd_mib=${OSD_MIB:-5120}
tuned=${TUNED:-0}
testing=${TESTING:-0}
groups=32
auth=none
((!testing)) || auth=cephx
export CEPH_CONF=$dir/ceph.conf

start() {
  local name=$1
  shift
  setsid "$@" -c "$CEPH_CONF" -f </dev/null >>"$dir/$name.out" 2>&1 &
  echo $! >"$dir/$name.pid"
}

is_ours() { grep -qzxF -- "$CEPH_CONF" "/proc/$1/cmdline" 2>/dev/null; }

stop() {
  local file pid
  for file in "$dir"/*.pid; do
    [[ -e $file ]] || continue
    pid=$(<"$file")
    if is_ours "$pid"; then kill -9 "$pid"; fi
    while is_ours "$pid"; do sleep .05; done
    rm "$file"
  done
}

ask() { timeout 60 ceph "$@"; }

configuration() {
  cat <<END
[global]
fsid = $1
mon_host = [v2:127.0.0.1:$port]
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
ms_bind_msgr1 = false
ms_bind_ipv6 = false
ms_bind_port_min = $((port + 1))
ms_bind_port_max = $((port + 99))
auth_cluster_required = $auth
auth_service_required = $auth
auth_client_required = $auth
auth_allow_insecure_global_id_reclaim = false
run_dir = $dir
crash_dir = $dir/crash
admin_socket =
log_file = $dir/\$name.log
mon_cluster_log_file = $dir/cluster.log
mon_data = $dir/mon
mgr_data = $dir/mgr
osd_data = $dir/osd\$id
keyring = $dir/keyring
mon_data_avail_warn = 1
mon_data_avail_crit = 1
mgr_initial_modules =
osd_crush_chooseleaf_type = 0
osd_pool_default_size = 3
osd_pool_default_min_size = 2
osd_pool_default_pg_autoscale_mode = off
osd_objectstore = bluestore
# virtio disks claim to be rotational, which would select the tuning for hard disks.
bluestore_debug_enforce_settings = ssd
# Equal durability: no write is acknowledged from the client's memory.
rbd_cache = false
END
  printf 'debug_%s = 0/0\n' ms osd bluestore bluefs bdev rocksdb rbd rados objecter objclass \
    optracker auth crush monc mgrc asok context finisher heartbeatmap perfcounter throttle timer \
    tp buffer lockdep journaler reserver
  ((!testing)) || cat <<END
paxos_propose_interval = 0.02
paxos_min_wait = 0.005
mgr_tick_period = 1
mgr_stats_period = 1
mon_allow_pool_delete = true
# A frozen OSD is to be waited for.
osd_heartbeat_grace = 600
END
  cat <<END
[osd]
osd_op_num_shards = $((tuned ? 1 : 8))
osd_op_num_threads_per_shard = 2
ms_async_op_threads = $((tuned ? 1 : 3))
osd_enable_op_tracker = $((!tuned))
[client]
log_file =
END
}

add_osd() {
  local id=$1 uuid=$2 osd=(ceph-osd)
  ((!tuned)) || osd=(env LD_PRELOAD=libtcmalloc_minimal.so.4 ceph-osd)
  mkdir "$dir/osd$id"
  if ((testing)); then
    truncate -s "${osd_mib}M" "$dir/osd$id/block"
  else
    # Real zeros: the first write to an unwritten extent costs the filesystem a journal commit.
    dd if=/dev/zero of="$dir/osd$id/block" bs=4M count=$((osd_mib / 4)) oflag=direct conv=fsync \
      status=none
  fi
  ceph-osd -i "$id" --mkfs --osd-uuid "$uuid" --no-mon-config >>"$dir/osd.$id.out" 2>&1
  start "osd.$id" "${osd[@]}" -i "$id"
}

add_key() {
  local name=$1
  shift
  ceph-authtool "$dir/keyring" --gen-key --name "$name" "$@" >/dev/null
}

make_keys() {
  local id
  add_key mon. --create-keyring --cap mon 'allow *'
  add_key client.admin --cap mon 'allow *' --cap osd 'allow *' --cap mgr 'allow *'
  add_key mgr.x --cap mon 'allow profile mgr' --cap osd 'allow *'
  for id in 0 1 2; do
    add_key "osd.$id" --cap mon 'allow profile osd' --cap mgr 'allow profile osd' --cap osd 'allow *'
  done
}

up() {
  local fsid uuid id job jobs=()
  fsid=$(</proc/sys/kernel/random/uuid)
  configuration "$fsid" >"$CEPH_CONF"
  monmaptool --create --fsid "$fsid" --addv a "[v2:127.0.0.1:$port]" --set-min-mon-release 16 \
    --enable-all-features "$dir/monmap" >/dev/null
  make_keys
  ceph-mon --mkfs -i a --monmap "$dir/monmap" --keyring "$dir/keyring"
  start mon ceph-mon -i a
  ask config set global mgr/devicehealth/enable_monitoring false --force
  mkdir "$dir/mgr"
  start mgr ceph-mgr -i x
  for id in 0 1 2; do
    uuid=$(</proc/sys/kernel/random/uuid)
    ask osd new "$uuid" "$id" >/dev/null
    add_osd "$id" "$uuid" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job"; done
  ask osd set noscrub
  ask osd set nodeep-scrub
  ask osd pool create rbd "$groups" "$groups"
  local deadline=$((SECONDS + 120))
  until [[ $(ask pg ls-by-pool rbd | grep -c ' active+clean ') == "$groups" ]]; do
    ((SECONDS < deadline))
    sleep 1
  done
  timeout 60 rbd pool init rbd
}

case ${2:-up} in
stop) stop ;;
up)
  mkdir -p "$dir"
  [[ -z $(ls -A "$dir") ]] || { echo "$dir is not empty" >&2 && exit 1; }
  trap 'stop; echo "Ceph did not start:" >&2; tail -n 5 "$dir"/*.out >&2' EXIT
  up
  trap - EXIT
  ;;
*) echo "usage: $0 DIR [stop]" >&2 && exit 2 ;;
esac
