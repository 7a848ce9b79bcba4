"""One rank's engine: scheduler, prefix cache, step runner, graphs, collectives and sampling."""
