# Sourced on every node before Ray starts; Ray's processes inherit all of it. HF_TOKEN and NCCL_* settings go here.
# A machine that needs more flags for `ray start`, such as --node-ip-address, sets DSV4_RAY_OPTIONS for its SSH user.
export PATH="$HOME/dsv4-venv/bin:$PATH"
export RAY_USAGE_STATS_ENABLED=0
export RAY_SERVE_ENABLE_HA_PROXY=1 RAY_SERVE_THROUGHPUT_OPTIMIZED=1
# HAProxy reloads when the ingresses change, and by default cuts the streams that are still open two minutes later.
export RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=14400
ulimit -n 65536 2>/dev/null || true
