"""Storage for Perdure. Nothing here is public: import from `perdure`."""
