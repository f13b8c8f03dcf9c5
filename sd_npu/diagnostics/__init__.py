"""The benchmark, the tuner, the doctor and the audit."""
