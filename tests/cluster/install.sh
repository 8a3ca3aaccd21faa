#!/usr/bin/env bash
# Puts the programs that tests/cluster runs into the folder $1. Needs root, debootstrap and micromamba.
set -euo pipefail
mkdir -p "$1"
cd "$1"

# Slurm changed in 23.11, and neither Debian 12 nor conda-forge has a version that new. Debian 13 has 24.11.
if [ ! -e debian/.installed ]; then
    rm -rf debian
    debootstrap --variant=minbase --include=slurmctld,slurmd,slurm-client,munge,openssh-server,openssh-client,pdsh \
        trixie debian
    touch debian/.installed
fi

for pair in openmpi4:openmpi=4 openmpi5:openmpi=5 mpich:mpich mvapich:mvapich impi:impi_rt; do
    folder=${pair%%:*}
    [ -e "$folder/bin/mpirun" ] || micromamba create --yes --quiet --prefix "$PWD/$folder" -c conda-forge "${pair#*:}"
done
