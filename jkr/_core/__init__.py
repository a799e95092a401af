"""The vocabulary that every layer shares: arrays, pytrees, compiling, guarded arithmetic."""
