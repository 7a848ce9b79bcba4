# From the repository's root:  ray up deploy/gcp.yaml
# Set the project and the zone first. The default network admits SSH from outside, and none of Ray's ports.
cluster_name: dsv4
max_workers: 4
idle_timeout_minutes: 10

provider:
  type: gcp
  project_id: your-project
  region: us-central1
  availability_zone: us-central1-b
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 16 }
    node_config:
      machineType: n2-standard-16
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 200
            # One image for all nodes, so that they have one Python.
            sourceImage: &image projects/ubuntu-os-accelerator-images/global/images/family/ubuntu-accelerator-2404-amd64-with-nvidia-580
  gpus: # launched when a group needs room
    min_workers: 0
    max_workers: 4
    resources: { CPU: 208, GPU: 8 }
    node_config:
      machineType: a3-highgpu-8g # 8 H100s: copy ready/flash-8xh100.yaml over serve.yaml
      scheduling:
        - onHostMaintenance: TERMINATE
      disks:
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 1200 # each node downloads the whole checkpoint: 160 GB for Flash, 865 GB for Pro
            diskType: zones/us-central1-b/diskTypes/pd-ssd # the zone again
            sourceImage: *image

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

initialization_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update -qq
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq python3-venv python3-dev gcc rsync
setup_commands:
  - bash ~/dsv4-serve/deploy/install.sh google-api-python-client cryptography
head_setup_commands:
  - . ~/dsv4-serve/deploy/env.sh && dsv4 validate ~/dsv4-serve/deploy/serve.yaml
worker_setup_commands: []

head_start_ray_commands:
  - . ~/dsv4-serve/deploy/env.sh && ray stop
  - >-
    . ~/dsv4-serve/deploy/env.sh && ray start --head --port=6379 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml $DSV4_RAY_OPTIONS
  - . ~/dsv4-serve/deploy/env.sh && serve deploy ~/dsv4-serve/deploy/serve.yaml
worker_start_ray_commands:
  - . ~/dsv4-serve/deploy/env.sh && ray stop
  - . ~/dsv4-serve/deploy/env.sh && ray start --address=$RAY_HEAD_IP:6379 $DSV4_RAY_OPTIONS
