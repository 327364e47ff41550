#!/bin/bash
#SBATCH --job-name=dedup
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --chdir=/
#SBATCH --output=/jobs/j/output.log
#SBATCH --open-mode=append
#SBATCH --partition=batch
#SBATCH --time=4:00:00
#SBATCH --gres=gpu:a100:8
#SBATCH --exclusive
#SBATCH --mincpus=16
#SBATCH --mem=65536M
#SBATCH --requeue
#SBATCH --mail-type=END
#SBATCH --comment="a \"b\" \#c"
set -eu

export CURATOR_CLUSTER_RMM_POOL_SIZE=72GiB
export CURATOR_CLUSTER_MODE=dask
export CURATOR_CLUSTER_COMMAND='echo one
echo two
'
export CURATOR_CLUSTER_ENV='{
  "SWITCH": "on",
  "COUNTRY": "no",
  "VERSION": "1.10",
  "NOTE": "café 😀"
}'
export CURATOR_CLUSTER_JOB_DIR=/jobs/j
export CURATOR_CLUSTER_WORKDIR=/

source /jobs/j/curator-cluster-lib.sh
log_dir=/jobs/j/logs
add_mounts /:/,/jobs/j:/jobs/j
mount_scratch /tmp /var/tmp
log_dir=$(on_host "$log_dir")
container=(use_pyxis example.com/curator:1 /)
max_requeues=2
run_job "$log_dir" python3 /jobs/j/curator_cluster.zip run
