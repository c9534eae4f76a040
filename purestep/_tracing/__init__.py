"""What a running trace is told and asked."""
