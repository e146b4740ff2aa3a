#!/bin/sh
# Usage: node.sh FOLDER
# Runs a Slurm cluster of one node until it is killed. Its configuration, state and logs go in FOLDER.
# It makes namespaces of its own, so that its only network is loopback, and no daemon or job outlives it.
set -eu
if [ $$ != 1 ]; then
    exec unshare --net --uts --ipc --pid --mount-proc --kill-child "$0" "$@"
fi
cd "$1"
hostname node
printf '%s\n' '127.0.0.1 localhost' '::1 localhost' '192.0.2.1 node' >hosts
mount --bind hosts /etc/hosts
ip link set lo up
ip address add 192.0.2.1 dev lo # Slurm resolves no name on a host that has only 127.0.0.1.

# Slurm hands out GPUs by their device files, which nothing opens.
for gpu in 0 1 2 3 4 5 6 7; do mknod gpu$gpu c 1 3; done
echo "Name=gpu File=$PWD/gpu[0-7]" >gres.conf

# config_overrides lets the node claim more than the machine has. A requeued job waits for cred_expire seconds.
cat >slurm.conf <<END
ClusterName=lmpipe
SlurmctldHost=node
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket,cred_expire=5
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
GresTypes=gpu
NodeName=node CPUs=64 RealMemory=512000 Gres=gpu:8
PartitionName=all Nodes=node Default=YES
END
mkdir state spool
export SLURM_CONF="$PWD/slurm.conf"
mungekey --keyfile munge.key
munged --force --key-file munge.key --socket munge.socket --pid-file munge.pid --seed-file munge.seed --log-file munge.log
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
wait
