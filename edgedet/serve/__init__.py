"""`edgedet serve`: cameras as a service, with stored events, a live page and metrics."""
