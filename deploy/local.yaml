# Your own machines. From the repository's root:  ray up deploy/local.yaml
# Each needs SSH, rsync, gcc, and the same Python of 3.11 or later, with venv and headers.
# Keep them on a private network: the token guards Ray, but encrypts nothing, and does not cover the collectives.
cluster_name: dsv4

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]
auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519 # the head gets a copy, to reach the others

auth_mode: token # ray up makes ~/.ray/auth_token here, and copies it to every node

file_mounts:
  ~/dsv4-serve/cluster: cluster
  ~/dsv4-serve/worker: worker
  ~/dsv4-serve/model: model
  ~/dsv4-serve/kernels: kernels
  ~/dsv4-serve/deploy: deploy
  ~/dsv4-serve/pyproject.toml: pyproject.toml
  ~/dsv4-serve/constraints.txt: constraints.txt
  ~/dsv4-serve/README.md: README.md
rsync_exclude: [__pycache__]

setup_commands:
  - bash ~/dsv4-serve/deploy/install.sh
head_setup_commands:
  - . ~/dsv4-serve/deploy/env.sh && dsv4 validate ~/dsv4-serve/deploy/serve.yaml
worker_setup_commands: []

head_start_ray_commands:
  - . ~/dsv4-serve/deploy/env.sh && ray stop
  # Autoscaler v2 does not start the other machines.
  - >-
    . ~/dsv4-serve/deploy/env.sh && RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml $DSV4_RAY_OPTIONS
  - . ~/dsv4-serve/deploy/env.sh && serve deploy ~/dsv4-serve/deploy/serve.yaml
worker_start_ray_commands:
  - . ~/dsv4-serve/deploy/env.sh && ray stop
  - . ~/dsv4-serve/deploy/env.sh && ray start --address=$RAY_HEAD_IP:6379 $DSV4_RAY_OPTIONS
