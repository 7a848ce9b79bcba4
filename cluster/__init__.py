"""The Ray Serve application: command line, config, HTTP API, router and worker deployment."""
