# Passed to `accelerate launch` instead of the user's default config. The trainer sets precision and DeepSpeed.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"
rdzv_backend: static
same_network: true
