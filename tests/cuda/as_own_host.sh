#!/usr/bin/env bash
# Runs a rank. Where there are fewer GPUs than ranks, each poses as a host of its own, since NCCL
# refuses two ranks of one host on one GPU. That tests the calls and their order, but not their speed.
set -euo pipefail
if (($(nvidia-smi -L | wc -l) < ${OMPI_COMM_WORLD_SIZE:-${PMI_SIZE:-1}})); then
  export NCCL_HOSTID=rank-$$ NCCL_NET=Socket NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
fi
exec "$@"
