"""The Serve application: its ingresses, and `groups` gangs of `dp_size` workers."""

from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from ray.serve import Application
from ray.serve.config import GangSchedulingConfig

from dsv4.cluster.config import Config, parse_config
from dsv4.cluster.ingress import Ingress
from dsv4.cluster.replica import Worker

LOGGING = {"log_level": "WARNING", "enable_access_log": False}


def build(args: Mapping[str, Any]) -> Application:
    """The `import_path` of a Serve config, whose `args` are config keys."""
    return application(parse_config(args))


def application(
    config: Config, folder: str | None = None, listen: bool = False, worker: type[Worker] = Worker
) -> Application:
    """`folder` is the model's, where every node has it already. With `listen`, HTTP needs no proxy."""
    if config.device == "auto":  # with `cuda`, Serve waits for GPUs that an autoscaler may yet bring
        config = config.on_cluster_with(int(ray.cluster_resources().get("GPU", 0)))
    source = folder or config.model
    workers = serve.deployment(
        worker,
        num_replicas=config.workers,
        gang_scheduling_config=GangSchedulingConfig(gang_size=config.dp_size),
        # A gang needs some resource to reserve, and any number of CPU workers may share a node.
        ray_actor_options={"num_cpus": 0.01, "num_gpus": int(config.device == "cuda")},
        health_check_period_s=2,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=config.drain_seconds + 5,
        max_constructor_retry_count=1,
        logging_config=LOGGING,
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        num_replicas=config.ingresses,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=1 << 20,  # the router bounds the queue, and answers 429 in OpenAI's shape
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=config.drain_seconds + 5,
        max_constructor_retry_count=1,
        logging_config=LOGGING,
    )
    return ingress.bind(config, source, workers.bind(config, source), listen)
