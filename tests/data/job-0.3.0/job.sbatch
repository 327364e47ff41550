#!/bin/bash
#SBATCH --job-name=job
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --chdir=/var/tmp/stored
#SBATCH --output=/var/tmp/stored/curator-jobs/job-20270103-020848-ad1ec6/output.log
#SBATCH --open-mode=append
#SBATCH --time=10
#SBATCH --exclusive
#SBATCH --mem=0
set -eu

export CURATOR_CLUSTER_WORKERS=1
export CURATOR_CLUSTER_MODE=dask
export CURATOR_CLUSTER_ENV='{
  "LANGUAGE_ID": "en"
}'
export CURATOR_CLUSTER_STAGES='{
  "here": [
    {
      "name": "clean",
      "settings": {
        "command": "python clean.py",
        "mode": "dask"
      }
    },
    {
      "name": "takedown",
      "settings": {
        "command": "rm in/gone.txt && python clean.py && exit 7",
        "mode": "dask"
      }
    }
  ],
  "before": 0,
  "after": []
}'
export CURATOR_CLUSTER_SNAPSHOT=1
export CURATOR_CLUSTER_JOB_DIR=/var/tmp/stored/curator-jobs/job-20270103-020848-ad1ec6
export CURATOR_CLUSTER_WORKDIR=/var/tmp/stored

source /var/tmp/stored/curator-jobs/job-20270103-020848-ad1ec6/curator-cluster-lib.sh
log_dir=/var/tmp/stored/curator-jobs/job-20270103-020848-ad1ec6/logs
run_job "$log_dir" /var/tmp/curator-cluster-tests-0/bare/bin/python -m curator_cluster run
