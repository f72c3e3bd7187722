# The cluster that slurm-local.sh starts. Small requests, so that several jobs run at once.
warning_seconds: 30
cpu: {partition: cpu, minutes: 60, cpus: 1, memory_gb: 2}
gpu: {partition: gpu, minutes: 60, cpus: 1, memory_gb: 4}
