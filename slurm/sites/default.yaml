# How jobs are requested. Copy this file, edit it, and pass site=FILE. An omitted key has the value shown here.
account: ""
qos: ""
setup: []             # shell lines that each job runs first, as in ["module load cuda"]

gpu_type: a100        # "" accepts any GPU
gpu_option: gres      # gres (--gres=gpu:a100:1), gpus-per-node (--gpus-per-node=a100:1) or none

array_limit: 1000     # longer arrays are split; at most the cluster's MaxArraySize
at_once: 256          # maximum number of concurrent tasks of one array
requeues: 20          # restarts after a time limit or preemption, before a job counts as failed
warning_seconds: 120  # how long before its time limit a job is signalled to save
offline: true         # jobs do not use the network; `anchorcomp prefetch` downloads the weights first

# cpus and memory_gb are per process. Time, CPUs and memory are capped at the partition's limits.
cpu:
  partition: ""       # "" is SBATCH_PARTITION, or Slurm's default
  minutes: 240
  cpus: 4
  memory_gb: 16       # 0 requests no memory, for sites that assign it
  options: {}         # more sbatch options, as in {constraint: skylake, exclusive: true}
gpu:
  partition: ""       # "" selects a partition that has these GPUs
  minutes: 240
  cpus: 4
  memory_gb: 16
  options: {}
