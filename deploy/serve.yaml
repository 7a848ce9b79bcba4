# What the cluster serves. `ray up` deploys this file; after an edit:  serve deploy deploy/serve.yaml
# `args` takes the keys of docs/configuration.md. This is Flash on four H200s; ready/ has other sizes.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # before you use 0.0.0.0, set api_keys below
  port: 8000

applications:
  - name: dsv4
    route_prefix: /
    import_path: dsv4.cluster.app:build
    args:
      model: deepseek-ai/DeepSeek-V4-Flash
      device: cuda
      groups: 1 # or {min: 1, max: 4}
      dp_size: 4
