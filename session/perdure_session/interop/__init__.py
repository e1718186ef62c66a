"""Moving conversations between history and files."""
