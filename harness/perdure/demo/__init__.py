"""`perdure demo`: a refund that survives a kill. `_workflow` is what a user would write; `_story` stages it."""
