# Ray Serve's config for several replicas of `shardline serve`: serve deploy launch/serve.yaml
# Every node needs Shardline, the model's location, and the token: either SHARDLINE_TOKEN in the
# environment of its `ray start`, or a file that `token_file` names. Never put the token here, as
# Ray stores this config and shows it in its dashboard.
proxy_location: EveryNode
http_options:
  host: 127.0.0.1  # 0.0.0.0 lets other machines in
  port: 8080
  request_timeout_s: 30
applications:
  - name: shardline
    route_prefix: /
    import_path: actors.serve.ray_serve:build
    args:  # the flags of `shardline serve`, with underscores
      location: /shared/model
    deployments:
      - name: Replica
        num_replicas: 2
        # Beyond these, Serve's proxy answers 503. The first is for each replica, and the second
        # for each proxy, where it has no limit by default.
        max_ongoing_requests: 32
        max_queued_requests: 64
        ray_actor_options: {num_cpus: 1}
        logging_config: {enable_access_log: false}
