global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: evo-controller
    static_configs:
      - targets: ["evo-controller:8113"]
  - job_name: rl-coordinator
    static_configs:
      - targets: ["rl-coordinator:8114"]
  - job_name: hf-publisher
    static_configs:
      - targets: ["hf-publisher:8115"]
  - job_name: inference-server
    static_configs:
      - targets: ["inference-server:8112"]
  - job_name: worker
    static_configs:
      - targets: ["worker:8116"]
    # It is there only under its profile, and its absence is no alarm.
    dns_sd_configs:
      - { names: [gpu-worker], type: A, port: 8116 }
