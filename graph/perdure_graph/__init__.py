"""The graph engine of Perdure. Nothing here is public: import from `perdure`."""
