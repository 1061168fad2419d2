"""The operations that blocks share. Each has one plain form and at most one fast form."""
