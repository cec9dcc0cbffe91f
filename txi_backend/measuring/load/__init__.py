"""The load generator: schedules, connections and workers. It writes one raw record a request."""
