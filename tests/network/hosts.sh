#!/bin/sh
# Two hosts for ranks: network namespaces that are joined only to each other. It needs root.
#
# hosts.sh NAME make | remove
# hosts.sh NAME wire up | down
# hosts.sh NAME rate BITS_A_SECOND | full   the speed of the link in each direction
# hosts.sh NAME mpirun COMMAND...           a rank on each host
set -eu
hosts=$1
verb=$2
shift 2

case $verb in
make)
    ip netns add "$hosts-1"
    ip netns add "$hosts-2"
    ip -n "$hosts-1" link add wire type veth peer name wire netns "$hosts-2"
    for host in 1 2; do
        ip -n "$hosts-$host" address add "192.0.2.$host/24" dev wire
        ip -n "$hosts-$host" link set lo up

        # Our ranks need no such help, but mpirun waits for a lost host until the kernel gives up on it.
        ip netns exec "$hosts-$host" sysctl -q net.ipv4.tcp_retries2=3
    done
    ;;
remove) for host in 1 2; do ip netns delete "$hosts-$host"; done ;;
wire) for host in 1 2; do ip -n "$hosts-$host" link set wire "$1"; done ;;
rate)
    for host in 1 2; do
        if [ "$1" = full ]; then
            tc -n "$hosts-$host" qdisc replace dev wire root pfifo
        else
            tc -n "$hosts-$host" qdisc replace dev wire root tbf rate "$1" burst 128k latency 1s
        fi
    done
    ;;
mpirun)
    # In place of ssh, mpirun gets a script that enters the second host.
    cat >enter <<END
#!/bin/sh
shift
exec ip netns exec $hosts-2 unshare --uts sh -c "hostname second; \$*"
END
    chmod +x enter
    exec ip netns exec "$hosts-1" mpirun --allow-run-as-root --stdin none --bind-to none --host 192.0.2.1,192.0.2.2 \
        --mca plm_rsh_agent "$PWD/enter" --mca pml ob1 --mca btl self,tcp -n 2 \
        --mca oob_tcp_keepalive_time 2 --mca oob_tcp_keepalive_intvl 1 --mca oob_tcp_keepalive_probes 2 "$@"
    ;;
*)
    echo "hosts.sh: there is no verb $verb" >&2
    exit 2
    ;;
esac
