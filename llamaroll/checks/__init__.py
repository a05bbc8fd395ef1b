"""Scenarios, the reference, verdicts, fuzzing and proofs."""
