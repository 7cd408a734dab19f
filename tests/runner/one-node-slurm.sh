#!/bin/sh
# Run a command beside a one-node Slurm. It has no authentication, so it lives in a network and a process namespace
# of its own, which hold only loopback and end with the command.
set -eu
if [ "${1:-}" != --inside ]; then
  exec unshare --net --pid --fork --kill-child --mount-proc "$0" --inside "$@"
fi
shift
ip link set lo up
ip addr add 127.0.0.2/8 dev lo # getaddrinfo wants an address besides 127.0.0.1.
mkdir slurm slurm/state slurm/spool
export SLURM_CONF="$PWD/slurm/slurm.conf"
cat > "$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/slurm/state
SlurmdSpoolDir=$PWD/slurm/spool
SlurmctldPidFile=$PWD/slurm/controller.pid
SlurmdPidFile=$PWD/slurm/node.pid
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=localhost Default=YES State=UP
CONF
slurmctld -D > slurm/controller.log 2>&1 &
slurmd -D -N localhost > slurm/node.log 2>&1 &
for _ in $(seq 60); do
  [ "$(sinfo --noheader --format %t 2> /dev/null)" = idle ] && break
  sleep 0.5
done
"$@"
