"""The HTTP API and the inspector. `perdure.server` is their public face."""
